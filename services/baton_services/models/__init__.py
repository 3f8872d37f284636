"""One package for each model family, with a `build` function. Nothing here knows gRPC."""

import importlib
from typing import Any

import torch

from baton.checkpoint import Checkpoint
from baton.errors import unusable
from baton.topology import Kind, detect_family
from baton_services.models.weights import load_weights


def load_model(
    checkpoint: Checkpoint, kind: Kind, own_prefix: bool, device: torch.device, dtype: torch.dtype
) -> tuple[Any, str]:
    """An `ArModel` or a `DitModel` that holds only what its stage needs, and the shared weights' id."""
    family = importlib.import_module(f"{__name__}.{detect_family(checkpoint).name}")
    try:
        with torch.device("meta"):
            model = family.build(checkpoint, kind, own_prefix)
    except ValueError as error:
        raise unusable(f"the sizes in {checkpoint.file('config.json')} do not make a model: {error}") from error
    return model.eval(), load_weights(model, checkpoint, device, dtype, family.SHARED_WEIGHTS)
