"""One package for each model family, with `load` and `adapter_targets`. Nothing here knows gRPC."""

import importlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from baton.checkpoint import Checkpoint
from baton.topology import Kind, detect_family
from baton_services.models.peft_files import install_adapters
from baton_services.models.weights import Loaded


def load_model(
    checkpoint: Checkpoint,
    kind: Kind,
    own_prefix: bool,
    device: torch.device,
    dtype: torch.dtype,
    adapters: Mapping[str, str] | None = None,
) -> Loaded:
    """The model holds only what its stage needs."""
    family = importlib.import_module(f"{__name__}.{detect_family(checkpoint).name}")
    loaded: Loaded = family.load(checkpoint, kind, own_prefix, device, dtype)
    if not adapters:
        return loaded
    return replace(loaded, adapters=install_adapters(adapters, family.adapter_targets(loaded.model), device))
