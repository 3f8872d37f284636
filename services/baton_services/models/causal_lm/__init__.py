"""Any causal language model of transformers, with its own layers and Baton's attention."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from baton.checkpoint import Checkpoint
from baton.errors import summary, unusable
from baton.topology import Kind
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.adapters import Update
from baton_services.models.causal_lm.model import CausalLm
from baton_services.models.causal_lm.packing import Packed
from baton_services.models.causal_lm.probe import Unservable, adapt, check_config
from baton_services.models.peft_files import Target
from baton_services.models.weights import Loaded, combine, digest


@torch.inference_mode()
def load(checkpoint: Checkpoint, kind: Kind, own_prefix: bool, device: torch.device, dtype: torch.dtype) -> Loaded:
    config = checkpoint.json("config.json")
    name = config["architectures"][0]
    if kind != "ar":
        raise unusable(f"{name} is a language model, and has no {kind} stage")
    transformers.logging.set_verbosity(logging.CRITICAL)  # its lines repeat our errors, and are not JSON
    transformers.logging.disable_progress_bar()
    try:
        if config.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise Unservable(f"transformers has no causal LM of type {config.get('model_type')!r}")
        network = _read(checkpoint, dtype).to(device)
        weights_id = combine({name: digest(weight) for name, weight in network.named_parameters()})
        count = sum(weight.numel() for weight in network.parameters())
        return Loaded(adapt(network), count, weights_id, weights_id, weights_id)
    except Unservable as reason:
        raise unusable(f"the architecture {name} cannot be served: {reason}") from reason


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
    try:
        config = transformers.AutoConfig.from_pretrained(**checkpoint.source)
        check_config(config)  # before the weights are fetched
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            **checkpoint.source,
            dtype=dtype,
            use_safetensors=True,
            attn_implementation="eager",
            output_loading_info=True,
        )
    except Unservable:
        raise
    except Exception as error:  # the library raises many kinds
        raise unusable(f"model {checkpoint.name!r} cannot be loaded: {summary(error)}") from error
    network, report = loaded
    if report["missing_keys"]:  # transformers would fill them with noise
        raise unusable(f"model {checkpoint.name!r} has no tensor {min(report['missing_keys'])}")
    return network.requires_grad_(False)
