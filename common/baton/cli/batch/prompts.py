"""A file of prompts: one on each line, as plain text or as a JSON object with options."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.client.requests import image_file
from baton.config.limits import MAX_IMAGES
from baton.config.options import OPTIONS
from baton.errors import invalid

_MAX_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ["prompt", *(name for name, option in OPTIONS.items() if option.in_file)]


@dataclass(frozen=True)
class PromptFile:
    path: Path
    lines: dict[int, str]  # those that are not blank, by their numbers
    is_json: bool

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        """Reads the file. A byte that is not UTF-8 fails only its own line, when that is parsed."""
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise invalid("--prompts", f"{path} has more than the limit of {_MAX_BYTES} characters")
        if "\0" in text[:8] or text.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16, with or without a BOM
            raise invalid("--prompts", f"{path} is not UTF-8 text; if it is UTF-16, save it again as UTF-8")
        lines = {number: kept for number, line in enumerate(text.split("\n"), 1) if (kept := _trimmed(line))}
        if not lines:
            raise invalid("--prompts", f"{path} has no prompts")
        first = next(iter(lines.values()))
        named_json = path.suffix.lower() in _JSON_SUFFIXES
        if named_json and (first == "{" or first.startswith("[")):
            raise invalid("--prompts", f"{path} is one JSON document; write one object on each line")
        return cls(path, lines, named_json or bool(re.match(r'\{\s*"', first)))

    def request(self, number: int) -> dict[str, Any]:
        """Returns the line's options with its images loaded. Their paths are relative to the file's folder."""
        given = self.options(number)
        self._read_images(given)
        return given

    def options(self, number: int) -> dict[str, Any]:
        """Parses one line into its options, among which is its prompt."""
        line = self.lines[number]
        if re.search("[\udc80-\udcff]", line):
            raise invalid("the line", "is not UTF-8 text")
        if not self.is_json:
            return {"prompt": line}
        try:
            given = json.loads(line, parse_float=_number)
        except (ValueError, RecursionError) as error:
            place = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            raise invalid("the line", f"is not JSON: {getattr(error, 'msg', error)}{place}") from None
        if not isinstance(given, dict):
            raise invalid("the line", 'must be a JSON object, such as {"prompt": "a cat"}')
        if unknown := [key for key in given if key not in _KEYS]:
            raise invalid(unknown[0][:40], f"unknown key; the keys are {', '.join(_KEYS)}")
        return {key: value for key, value in given.items() if value is not None}

    def _read_images(self, given: dict[str, Any]) -> None:
        turns = given["messages"] if isinstance(given.get("messages"), list) else []
        count = 0
        for holder in (given, *turns):
            if not (isinstance(holder, dict) and (names := holder.get("images"))):
                continue
            names = names if isinstance(names, list) else [names]
            if not all(isinstance(name, str) and "\0" not in name for name in names):
                raise invalid("images", "must be a path, or a list of paths")
            count += len(names)
            if count > MAX_IMAGES:  # checked first, so that they are never all in memory
                raise invalid("images", f"there are more than the limit of {MAX_IMAGES}")
            holder["images"] = [image_file(self.path.parent / name) for name in names]


def _number(text: str) -> float:
    """Parses a JSON float, and makes a whole one an int.

    pandas writes 7.0 for 7 in a column that has gaps. Past 2**53 the digits may be wrong, so it stays a float.
    """
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _trimmed(line: str) -> str:
    return line.removeprefix("\N{BYTE ORDER MARK}").strip()  # concatenated files have a BOM at the start of each
