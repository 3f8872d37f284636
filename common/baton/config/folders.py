"""Where Baton keeps what outlives it."""

import os
from pathlib import Path


def data_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share"), "baton")
