"""The ways in which a worker may span devices."""

from baton.config.checkpoint import Checkpoint
from baton.config.settings import EngineSettings
from baton.errors import unusable
from baton_services.models import loader_of


def check_degrees(checkpoint: Checkpoint, settings: EngineSettings) -> None:
    if (degree := settings.tensor_parallel) not in (degrees := loader_of(checkpoint).degrees(checkpoint)):
        listed = ", ".join(map(str, degrees))
        raise unusable(f"tensor_parallel: {degree} does not divide model {checkpoint.name!r}, which takes {listed}")
