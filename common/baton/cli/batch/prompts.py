"""A file of prompts: plain text, JSON Lines, or a spreadsheet's table."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.cli.batch.cells import KEYS, plain_number
from baton.cli.batch.table import Table, trimmed
from baton.client.requests import image_file
from baton.config.limits import MAX_IMAGES
from baton.config.options import OPTIONS
from baton.errors import invalid

LABELS = ("id", "metadata")  # they go into a line's record, and not into its request
_MAX_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_HEADER_ROWS = 20  # an export may have a title and notes above its header
_KEYS = [*KEYS, "metadata"]
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_SAVE_AGAIN = "save it as UTF-8, which a spreadsheet calls CSV UTF-8"


@dataclass(frozen=True)
class PromptFile:
    path: Path
    lines: dict[int, str]  # those that are not blank, by their numbers. A table's row has that of its first line
    is_json: bool = False
    table: Table | None = None

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        text, suffix = _read_text(path), path.suffix.lower()
        lines = {number: kept for number, line in enumerate(text.split("\n"), 1) if (kept := trimmed(line))}
        if not lines:
            raise invalid("--prompts", f"{path} has no prompts")
        first = next(iter(lines.values()))
        if suffix in _JSON_SUFFIXES and (first == "{" or first.startswith("[")):
            raise invalid("--prompts", f"{path} is one JSON document; write one object on each line")
        if suffix in _JSON_SUFFIXES or re.match(r'\{\s*"', first):
            return cls(path, lines, is_json=True)
        if suffix in _TABLE_SUFFIXES:
            if table := Table.find(text, _HEADER_ROWS):
                return cls._of_table(path, table)
            problem = f"has no column named prompt; its first line is {first[:80]!r}"
            raise invalid("--prompts", f"{path} {problem}. Add a header, or name it .txt if each line is a prompt")
        # A spreadsheet saves tab-separated text as .txt, and a pipe has no suffix.
        if (table := Table.find(text, 1)) and len(table.keys) > 1:
            return cls._of_table(path, table)
        return cls(path, lines)

    @classmethod
    def _of_table(cls, path: Path, table: Table) -> "PromptFile":
        if _NOT_UTF8.search("".join(table.header.cells)):
            raise invalid("--prompts", f"the header of {path} is not UTF-8 text; {_SAVE_AGAIN}")
        if name := table.repeated_column():
            raise invalid("--prompts", f"{path} has two columns for {name[:40]}")
        if not table.rows:
            raise invalid("--prompts", f"{path} has no prompts below its header")
        return cls(path, {number: " ".join(row.cells) for number, row in table.rows.items()}, table=table)

    def hints(self) -> list[str]:
        """Says which parts of a table have no effect on the requests."""
        hints = []
        if self.table and self.table.header.line > 1:
            hints.append(f"the header is on line {self.table.header.line}, and the lines above it are left out")
        if self.table and (others := self.table.other_columns):
            hints.append(f"these columns are no options, and change no request: {', '.join(others)[:400]}")
        return hints

    def request(self, number: int) -> dict[str, Any]:
        """Returns the line's options with its pictures loaded. Their paths are relative to the file's folder."""
        given = self.options(number)
        self._read_images(given)
        if "mask" in given:
            given["mask"] = self._read_picture("mask", given["mask"])
        if "control" in given:
            given["control"] = self._read_control(given["control"])
        return given

    def options(self, number: int) -> dict[str, Any]:
        """Returns the line's options, among which is its prompt."""
        return {key: value for key, value in self._parse(number).items() if key not in LABELS}

    def labels(self, number: int) -> dict[str, Any]:
        """Returns the line's `id` and `metadata`, if it has them."""
        return {key: value for key, value in self._parse(number).items() if key in LABELS}

    def _parse(self, number: int) -> dict[str, Any]:
        line = self.lines[number]
        if _NOT_UTF8.search(line):
            raise invalid("the line", f"is not UTF-8 text; {_SAVE_AGAIN}")
        if self.table:
            return self.table.parse(number)
        return _parse_json(line) if self.is_json else {"prompt": line}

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

    def _read_control(self, paths: Any) -> dict[str, bytes]:
        if not isinstance(paths, dict):
            raise invalid("control", 'must give a path for each ControlNet, such as {"depth": "depth.png"}')
        if (limit := OPTIONS["control"].max_entries) and len(paths) > limit:  # before they are read
            raise invalid("control", f"has {len(paths)} entries; the limit is {limit}")
        return {name: self._read_picture(f"control.{name[:64]}", path) for name, path in paths.items()}

    def _read_picture(self, field: str, path: Any) -> bytes:
        if not (isinstance(path, str) and path and "\0" not in path):
            raise invalid(field, "must be a path")
        return image_file(self.path.parent / path, field)


def _read_text(path: Path) -> str:
    """A byte that is not UTF-8 fails only its own line, when that is parsed."""
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise invalid("--prompts", f"{path} is a workbook; save its sheet as CSV UTF-8")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise invalid("--prompts", f"{path} has more than the limit of {_MAX_BYTES} characters")
    if "\0" in text[:8] or text.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16, with or without a BOM
        raise invalid("--prompts", f"{path} is not UTF-8 text; if it is UTF-16, {_SAVE_AGAIN}")
    return text


def _parse_json(line: str) -> dict[str, Any]:
    try:
        given = json.loads(line, parse_float=plain_number)
    except (ValueError, RecursionError) as error:
        place = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise invalid("the line", f"is not JSON: {getattr(error, 'msg', error)}{place}") from None
    if not isinstance(given, dict):
        raise invalid("the line", 'must be a JSON object, such as {"prompt": "a cat"}')
    if unknown := [key for key in given if key not in _KEYS]:
        raise invalid(unknown[0][:40], f"unknown key; put your own under metadata. The keys are {', '.join(_KEYS)}")
    if not isinstance(given.get("id"), str | int | float | None):
        raise invalid("id", "must be a string or a number")
    return {key: value for key, value in given.items() if value is not None}
