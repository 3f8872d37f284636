"""One package for each model family, with a `load` function. Nothing here knows gRPC."""

import importlib

import torch

from baton.checkpoint import Checkpoint
from baton.topology import Kind, detect_family
from baton_services.models.weights import Loaded


def load_model(
    checkpoint: Checkpoint, kind: Kind, own_prefix: bool, device: torch.device, dtype: torch.dtype
) -> Loaded:
    """The model holds only what its stage needs."""
    family = importlib.import_module(f"{__name__}.{detect_family(checkpoint).name}")
    return family.load(checkpoint, kind, own_prefix, device, dtype)
