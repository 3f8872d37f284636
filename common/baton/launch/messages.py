"""What a launcher and its gateway tell each other while they serve.

Each message has the whole state, and not a change to it. So only the newest counts, and none can be missed.
"""

from pydantic import Field

from baton.config.settings import ModelSettings
from baton.config.strict import Strict


class Version(Strict):
    """A model as one edit of the stack file describes it. A stage whose workers are not running has no addresses."""

    number: int = 0
    settings: ModelSettings
    launched: tuple[str, ...] = ()  # the launcher's own workers, for which requests wait
    failures: int = 0  # how often it has failed to load
    problem: str = ""  # the last of those failures, unless it is loading again

    @property
    def is_unloaded(self) -> bool:
        stages = self.settings.stages.values()
        return any("addresses" in stage.model_fields_set and not stage.addresses for stage in stages)


class Update(Strict):
    serial: int = 0
    models: dict[str, tuple[Version, ...]]  # the one to serve, and then any that is to replace it when it is ready


class ModelUse(Strict):
    version: int  # the one that takes requests
    is_loaded: bool
    running: int
    waiting: int  # for the model to load
    arrivals: int  # ever, so that a request between two reports counts too


class Use(Strict):
    serial: int = -1  # of the update that the gateway has acted on
    models: dict[str, ModelUse] = Field(default_factory=dict)
    refused: dict[int, str] = Field(default_factory=dict)  # why a version cannot be served, by its number
    addresses: frozenset[str] = frozenset()  # of the workers that it may still call
