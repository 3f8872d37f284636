"""Where Baton keeps what outlives it."""

import os
from pathlib import Path

from baton.rpc.channels import DEFAULT_PORT


def data_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share"), "baton")


def default_database(port: int = DEFAULT_PORT) -> str:
    """Each port has its own, since two servers that shared one would run each other's jobs."""
    return str(data_folder() / ("jobs.sqlite" if port == DEFAULT_PORT else f"jobs-{port}.sqlite"))
