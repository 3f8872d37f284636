"""Any causal language model of transformers, with its own layers and Baton's attention."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from baton.checkpoint import Checkpoint
from baton.errors import BatonError, summary, unusable
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.adapters import Update
from baton_services.models.build import Build, Loaded, Outline
from baton_services.models.causal_lm.model import CausalLm
from baton_services.models.causal_lm.packing import Packed
from baton_services.models.causal_lm.probe import Unservable, adapt, check_config, context_length
from baton_services.models.identity import combine, digest
from baton_services.models.peft_files import Target


def degrees(checkpoint: Checkpoint) -> list[int]:
    return [1]


def outline(checkpoint: Checkpoint, build: Build) -> Outline:
    """Its state is an estimate, since only a pass tells how a model attends."""
    with _refusing(checkpoint, build) as config, torch.device("meta"):
        network, text = AutoModelForCausalLM.from_config(config), config.get_text_config(decoder=True)
        length, heads = context_length(text), getattr(text, "num_attention_heads", 1)
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        values = text.num_hidden_layers * 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_dim
    size = build.dtype.itemsize * sum(weight.numel() for weight in network.parameters())
    for layer in _block_linears(network) if build.int8 else ():
        size -= layer.weight.numel() * (build.dtype.itemsize - 1) - 4 * layer.out_features
    return Outline(size, values * build.dtype.itemsize, length)


@torch.inference_mode()
def load(checkpoint: Checkpoint, build: Build) -> Loaded:
    with _refusing(checkpoint, build):
        network = _read(checkpoint, build.dtype)
        weights_id = combine({name: digest(weight) for name, weight in network.named_parameters()})
        count = sum(weight.numel() for weight in network.parameters())
        if build.int8:
            _quantize(network, build.device)
        return Loaded(adapt(network.to(build.device)), count, weights_id, weights_id, weights_id)


@contextmanager
def _refusing(checkpoint: Checkpoint, build: Build) -> Iterator[Any]:
    """Gives the configuration, which it has checked before any weights are fetched."""
    keys = checkpoint.json("config.json")
    name = keys["architectures"][0]
    if build.kind != "ar":
        raise unusable(f"{name} is a language model, and has no {build.kind} stage")
    if build.compile:
        raise unusable(f"compile: would do nothing for {name}, since Baton runs transformers' layers as they are")
    transformers.logging.set_verbosity(logging.CRITICAL)  # its lines repeat our errors, and are not JSON
    transformers.logging.disable_progress_bar()
    try:
        if keys.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise Unservable(f"transformers has no causal LM of type {keys.get('model_type')!r}")
        config = transformers.AutoConfig.from_pretrained(**checkpoint.source)
        check_config(config)
        yield config
    except BatonError:
        raise
    except Unservable as reason:
        raise unusable(f"the architecture {name} cannot be served: {reason}") from reason
    except Exception as error:  # the library raises many kinds
        raise unusable(f"model {checkpoint.name!r} cannot be loaded: {summary(error)}") from error


def _block_linears(network: PreTrainedModel) -> list[nn.Linear]:
    head = network.get_output_embeddings()
    if not (layers := [layer for layer in network.modules() if type(layer) is nn.Linear and layer is not head]):
        raise unusable("quantize: would do nothing, since this model's blocks have none of torch's linear layers")
    return layers


def _quantize(network: PreTrainedModel, device: torch.device) -> None:
    from baton_services.models import int8  # slow to import

    for layer in _block_linears(network):
        layer.weight = nn.Parameter(int8.quantized(layer.weight.to(device)), requires_grad=False)


@torch.inference_mode()
def adapter_targets(model: CausalLm) -> dict[str, Target]:
    """The linear layers that a pass calls with all its tokens. An update of any other would go unnoticed."""
    targets, store, row = {}, KvStore(model, 1), Row([0] * 3)

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if len(inputs) == 1 and inputs[0].shape[:-1].numel() == len(row.ids):
            shape = output.shape[-1], inputs[0].shape[-1]
            targets[name] = Target(shape, output.dtype, partial(Update.attach, layer=layer))

    row.hidden_from = 0
    store.reserve(row)
    with ExitStack() as hooks:
        for name, layer in model.network.named_modules():
            if type(layer) in (nn.Linear, Conv1D, Packed):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        forward(model, store, [Span(row, 0, len(row.ids))])
    return targets


def _read(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        **checkpoint.source, dtype=dtype, use_safetensors=True, attn_implementation="eager", output_loading_info=True
    )
    network, report = loaded
    if report["missing_keys"]:  # transformers would fill them with noise
        raise unusable(f"model {checkpoint.name!r} has no tensor {min(report['missing_keys'])}")
    return network.requires_grad_(False)
