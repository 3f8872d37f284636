"""The device memory that a worker keeps for its folder's adapters."""

from baton.config.settings import WorkerSettings

_DEFAULT_BYTES = {"ar": 2 << 30, "dit": 2 << 30, "encoder": 512 << 20}  # most files leave the text encoders alone


def adapter_budget(settings: WorkerSettings) -> int:
    """The bytes on each rank's device."""
    if not settings.adapter_dir:
        return 0
    return int(settings.adapter_memory or _DEFAULT_BYTES[settings.kind])
