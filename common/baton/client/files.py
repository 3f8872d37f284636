"""Writes files so that a failure, such as a full disk, keeps the old file and names its path."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the path into an `OSError`. A failed write's own names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_file(path: Path, data: bytes) -> None:
    """Writes a file beside `path`, and renames it when it is whole."""
    target = Path(os.path.realpath(path))  # so that a link stays a link
    with naming(path):
        if path.exists() and not _is_replaceable(target):
            path.write_bytes(data)
            return
        partial = target.with_name(f".baton-{secrets.token_hex(8)}.part")
        try:
            with open(partial, "xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _is_replaceable(path: Path) -> bool:
    """A pipe or a device must stay what it is, and a rename must not get round a file's permissions."""
    return path.is_file() and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
