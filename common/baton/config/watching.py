"""Files that may change while a service runs: the stack file, the key file and certificates.

Their bytes are compared, and not their times or events. So every way of changing one counts, such as the symbolic link
that Kubernetes swaps, and a network file system works too.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from baton.errors import BatonError, summary, unusable

log = structlog.get_logger()

Value = TypeVar("Value")
_POLL_S = 1


class Watched(Generic[Value]):
    """Holds what `read` makes of the files. A thread replaces `value` after each good change."""

    def __init__(self, paths: Sequence[str | Path], read: Callable[[], Value]) -> None:
        self._paths, self._read = [Path(path) for path in paths], read
        self._names = ", ".join(map(str, paths))
        self._good = self._tried = self._seen = self._contents()
        self.value = read()
        if paths:
            threading.Thread(target=_keep_polling, args=[weakref.ref(self)], name="files", daemon=True).start()

    def poll(self) -> None:
        """Reads the files once they are as they were at the last poll, so that a writer has had time to finish."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            self._check_whole()
            value = self._read()
        except Exception as error:  # whatever is wrong with a file, the service goes on
            problem = str(error) if isinstance(error, BatonError) else summary(error)
            log.error("change refused", files=self._names, problem=problem)
            return
        if self._contents() == self._seen:  # otherwise `read` may have met a later write halfway
            self.value, self._good = value, self._seen
            log.info("files changed", files=self._names)
        else:
            self._tried = self._good

    def _contents(self) -> list[bytes]:
        return [_bytes_of(path) for path in self._paths]

    def _check_whole(self) -> None:
        """A file that breaks off may still be valid YAML, with half a key as its last value."""
        for path, old, new in zip(self._paths, self._good, self._seen, strict=True):
            is_start = new and old.startswith(new) and not new.endswith(b"\n")
            if is_start and old[len(new) : len(new) + 1].strip():
                raise unusable(f"{path} breaks off within a line; if it is whole, end it with a line break")


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""  # a pipe can be read only once
    except OSError:  # `read` names the cause
        return b""


def _keep_polling(reference: "weakref.ref[Watched[object]]") -> None:
    while True:
        time.sleep(_POLL_S)
        if (watched := reference()) is None:
            return
        watched.poll()
        del watched
