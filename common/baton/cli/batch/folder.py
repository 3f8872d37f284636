"""A batch's folder: its pictures, and `results.jsonl`, which has one record for each job that is finished."""

import fcntl
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from baton.cli import records
from baton.cli.batch.prompts import LABELS
from baton.client.events import Result
from baton.client.files import naming, write_file
from baton.errors import unusable

RESULTS = "results.jsonl"
_VERSION = 1
_MAX_NAME = 56  # characters of up to 4 bytes, so that the whole name stays within 255


@dataclass(frozen=True)
class Job:
    line: int
    key: str  # a hash of the request without its line number, so the file may be edited between runs
    name: str  # what the user calls its files, or ""
    labels: dict[str, Any]  # its `id` and `metadata`
    served: dict[str, Any]


class Folder:
    def __init__(self, path: Path, results: BinaryIO) -> None:
        self._path = path
        self._records: dict[str, dict[str, Any]] = {}  # by key
        results.seek(0)
        line = b"\n"
        for line in results:
            with suppress(ValueError):  # a run that was killed may leave half a record
                self._load_record(json.loads(line))
        if not line.endswith(b"\n"):
            self._append("")

    def _load_record(self, record: Any) -> None:
        match record:
            case {"version": int(version), "key": str(key), "images": list()} if version == _VERSION:
                self._records[key] = record
            case _:
                raise unusable(f"{self._path / RESULTS} is not from this version of Baton; choose another folder")

    def has(self, key: str) -> bool:
        return key in self._records and all((self._path / name).is_file() for name in self._records[key]["images"])

    def relabel(self, key: str, job: Job) -> None:
        """Writes a finished job's record again if its labels have changed, which needs no new picture."""
        old = self._records[key]
        new = {name: value for name, value in old.items() if name not in LABELS} | job.labels
        if new != old:
            self._append(json.dumps(new | {"line": job.line}))

    def add(self, job: Job, prompt: str, settings: dict[str, Any], result: Result) -> None:
        """Saves a job's images and then its record, so a record implies that its images exist. It is thread-safe."""
        asked = records.to_save({"prompt": prompt, "settings": settings, "served": job.served}, result)
        if result.prompt_is_private and result.images:  # a caption or a notice may repeat the prompt
            result = replace(result, text="", token_ids=[], logprobs=[], notices=[])
        names = []
        for index, image in enumerate(result.images):
            number = f"-{index + 1}" if len(result.images) > 1 else ""
            names.append(f"{_stem(job, asked['prompt'])}{number}.{image.mime_type.partition('/')[2]}")
            write_file(self._path / names[-1], records.with_metadata(image, asked, result, index))
        own = {"version": _VERSION, "line": job.line, "key": job.key} | job.labels | asked
        self._append(json.dumps(own | records.summary(result, names)))

    def _append(self, line: str) -> None:
        with naming(self._path / RESULTS), open(self._path / RESULTS, "ab") as results:
            results.write(line.encode() + b"\n")


def _stem(job: Job, prompt: str) -> str:
    """Names a job's files. The key keeps equal names apart, and a name can neither hide a file nor leave the folder."""
    name = re.sub(r"[^\w.-]+", "-", unicodedata.normalize("NFC", job.name))[:_MAX_NAME].strip(".-")
    if name:
        return f"{name}-{job.key[:8]}"
    words = "-".join(re.findall(r"[^\W_]+", prompt[:200].lower()))[:40].rstrip("-")
    return "-".join(filter(None, [f"{job.line:04}", words, job.key[:8]]))


@contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    """Opens the output folder, and locks it against other runs."""
    path.mkdir(parents=True, exist_ok=True)
    with open(path / RESULTS, "a+b") as results:
        try:
            fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise unusable(f"another run is writing to {path}") from None
        yield Folder(path, results)
