"""Any causal language model of transformers, with its own layers and Baton's attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from baton.config.checkpoint import LANGUAGE_MODEL, Checkpoint
from baton_services.backends.half_packing import HalfPacked
from baton_services.backends.lora import LoraStack
from baton_services.backends.packing import Packed
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.causal_lm.model import ATTENTION, CausalLm
from baton_services.models.causal_lm.probe import adapt, check_config, context_length
from baton_services.models.interfaces import AttentionParams, KvShape
from baton_services.weights import pretrained
from baton_services.weights.assembly import mark_sizes
from baton_services.weights.build import BuildConfig, LoadedModel, MemoryEstimate, cast_on_meta
from baton_services.weights.peft_files import Target
from baton_services.weights.peft_files import read_adapter as read_adapter
from baton_services.weights.sources import Source, replaced
from baton_services.weights.stored_tensors import check_method


def degrees(checkpoint: Checkpoint) -> list[int]:
    return [1]


def estimate(checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate:
    """The state's size is approximate, since only a pass tells how a model attends."""
    with _refusing(checkpoint, build) as config, torch.device("meta"):
        network, text = AutoModelForCausalLM.from_config(config), config.get_text_config(decoder=True)
        length, heads = context_length(text), getattr(text, "num_attention_heads", 1)
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_shape = KvShape(text.num_hidden_layers, getattr(text, "num_key_value_heads", None) or heads, head_dim)
    with pretrained.loading(checkpoint, build):
        mark_sizes(_source(checkpoint), network, build)
    return MemoryEstimate(
        pretrained.weight_bytes(network, build),
        kv_shape.values * build.dtype.itemsize,
        length,
        meta_model=partial(meta_model, network, kv_shape, length, build.dtype),
    )


def meta_model(network: PreTrainedModel, kv_shape: KvShape, length: int, dtype: torch.dtype) -> CausalLm:
    """Wraps a network that has no weights, and so cannot be probed."""
    cast_on_meta(network, dtype)
    network.set_attn_implementation(ATTENTION)
    return CausalLm(network.eval(), kv_shape, [AttentionParams()] * kv_shape.layers, length)


@torch.inference_mode()
def load(checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
    with _refusing(checkpoint, build):
        network = pretrained.read(_source(checkpoint), build, attn_implementation="eager")
        loaded = pretrained.place(network, build, _source(checkpoint))
        return replace(loaded, model=adapt(network, build.backends))


def _source(checkpoint: Checkpoint) -> Source:
    return replaced(Source(AutoModelForCausalLM, checkpoint, "", LANGUAGE_MODEL), checkpoint)


@contextmanager
def _refusing(checkpoint: Checkpoint, build: BuildConfig) -> Iterator[Any]:
    """Yields the configuration, checked before any weights are fetched, and turns failures into one line."""
    keys = checkpoint.json("config.json")
    with pretrained.loading(checkpoint, build):
        if keys.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise pretrained.Unservable(f"transformers has no causal LM of type {keys.get('model_type')!r}")
        config = transformers.AutoConfig.from_pretrained(**checkpoint.source)
        check_method(keys.get("quantization_config") or {}, f"model {checkpoint.name!r}")
        check_config(config)
        yield config


def meta_adapter_targets(checkpoint: Checkpoint, build: BuildConfig) -> dict[str, Target]:
    """All the linear layers but the output head. Only a pass can tell which of them `adapter_targets` leaves out."""
    with _refusing(checkpoint, build) as config, torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    targets = {}
    for name, layer in network.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and layer is not network.get_output_embeddings():
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            targets[name] = Target((weight.shape[0], weight.shape[1]), build.dtype, None)
    return targets


@torch.inference_mode()
def adapter_targets(model: CausalLm) -> dict[str, Target]:
    """The linear layers that a pass calls with all its tokens. An update of any other would go unnoticed."""
    targets, store, row = {}, KvStore(model, 1), Row([0] * 3)

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if len(inputs) == 1 and inputs[0].shape[:-1].numel() == len(row.ids):
            shape = output.shape[-1], inputs[0].shape[-1]
            targets[name] = Target(shape, output.dtype, partial(LoraStack.attach, layer=layer))

    row.hidden_from = 0
    store.reserve(row)
    with ExitStack() as hooks:
        for name, layer in model.network.named_modules():
            if type(layer) in (nn.Linear, Conv1D, Packed, HalfPacked):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        forward(model, store, [Span(row, 0, len(row.ids))])
    return targets
