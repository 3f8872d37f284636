"""The ways in which a worker may span devices."""

from baton.config.checkpoint import Checkpoint
from baton.config.settings import EngineSettings
from baton.errors import unusable
from baton_services.models import loader_of


def check_degrees(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    """A model that takes sequence ranks checks their number itself, as it is built."""
    loader = loader_of(checkpoint)
    for key in ("guidance_parallel", "sequence_parallel"):
        if getattr(settings, key) > 1 and not getattr(loader, "splits_steps", False):
            raise unusable(f"{key}: model {checkpoint.name!r} runs a denoise step on one rank")
    if (degree := settings.tensor_parallel) not in (degrees := loader.degrees(checkpoint)):
        listed = ", ".join(map(str, degrees))
        raise unusable(f"tensor_parallel: {degree} does not divide model {checkpoint.name!r}, which takes {listed}")
