"""A batch's folder: its pictures, and `results.jsonl`, which has one record for each job that is finished."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from baton.cli import records
from baton.client.events import Result
from baton.errors import unusable

RESULTS = "results.jsonl"
_VERSION = 1


@dataclass(frozen=True)
class Job:
    line: int
    key: str  # a hash of the request without its line number, so the file may be edited between runs


class Folder:
    def __init__(self, path: Path, results: BinaryIO, served: dict[str, str]) -> None:
        self._path, self._results, self._served = path, results, served
        self._files: dict[str, list[str]] = {}  # by key
        results.seek(0)
        line = b"\n"
        for line in results:
            with suppress(ValueError):  # a run that was killed may leave half a record
                self._load_record(json.loads(line))
        if not line.endswith(b"\n"):
            results.write(b"\n")

    def _load_record(self, record: Any) -> None:
        match record:
            case {"version": int(version), "key": str(key), "images": list(files)} if version == _VERSION:
                self._files[key] = files
            case _:
                raise unusable(f"{self._path / RESULTS} is not from this version of Baton; choose another folder")

    def has(self, job: Job) -> bool:
        return job.key in self._files and all((self._path / name).is_file() for name in self._files[job.key])

    def add(self, job: Job, prompt: str, settings: dict[str, Any], result: Result) -> None:
        """Saves a job's images and then its record, so a record implies that its images exist. It is thread-safe."""
        words = "-".join(re.findall(r"[^\W_]+", prompt[:200].lower()))[:40].rstrip("-")
        asked = {"prompt": prompt, "settings": settings, "served": self._served}
        stem = "-".join(filter(None, [f"{job.line:04}", words, job.key[:8]]))
        names = []
        for index, image in enumerate(result.images):
            number = f"-{index + 1}" if len(result.images) > 1 else ""
            names.append(f"{stem}{number}.{image.mime_type.removeprefix('image/')}")
            partial = self._path / f".{names[-1]}.part"
            with open(partial, "wb") as file:
                file.write(records.with_metadata(image, asked, result, index))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path / names[-1])
        own = {"version": _VERSION, "line": job.line, "key": job.key} | asked
        self._results.write(json.dumps(own | records.summary(result, names)).encode() + b"\n")
        self._results.flush()


@contextmanager
def open_folder(path: Path, served: dict[str, str]) -> Iterator[Folder]:
    """Opens the output folder, and locks it against other runs. `served` goes into each record."""
    path.mkdir(parents=True, exist_ok=True)
    with open(path / RESULTS, "a+b") as results:
        try:
            fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise unusable(f"another run is writing to {path}") from None
        yield Folder(path, results, served)
