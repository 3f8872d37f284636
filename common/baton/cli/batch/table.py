"""A table of prompts, as a spreadsheet saves it: CSV or TSV, with a header row."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from baton.cli.batch.cells import key_of, parse_cell
from baton.errors import invalid

_SEPARATORS = ",;\t"
_NO_SEPARATOR = "\x1f"  # for a table of one column, in which a comma is text
_FENCE = ["```"]  # ends a table that was copied from Markdown


@dataclass(frozen=True)
class Row:
    line: int  # on which it starts
    cells: list[str]
    problem: str = ""  # why it has no cells


@dataclass(frozen=True)
class Table:
    header: Row
    rows: dict[int, Row]  # those that are not empty, by their lines
    keys: list[str | None]  # of each column. None is for one that is no option

    @classmethod
    def find(cls, text: str, within: int) -> "Table | None":
        """Returns the table whose header is among the text's first `within` rows, if there is one."""
        headers = {separator: _find_header(text, separator, within) for separator in _SEPARATORS}
        found = [(separator, header) for separator, header in headers.items() if header]
        if not found:
            return None
        separator, header = max(found, key=lambda pair: len(pair[1].cells))
        rows = {
            row.line: row
            for row in _read_rows(text, separator if len(header.cells) > 1 else _NO_SEPARATOR)
            if row.line > header.line and row.cells not in (header.cells, _FENCE)  # joined files repeat the header
        }
        return cls(header, rows, [key_of(name) for name in header.cells])

    @property
    def other_columns(self) -> list[str]:
        return [name for name, key in zip(self.header.cells, self.keys, strict=True) if name and not key]

    def repeated_column(self) -> str | None:
        seen = set()
        for name in [*filter(None, self.keys), *self.other_columns]:
            if name in seen:
                return name
            seen.add(name)
        return None

    def parse(self, line: int) -> dict[str, Any]:
        """Returns a row as a line of JSON would give it. An empty cell leaves its option unset."""
        row = self.rows[line]
        if row.problem:
            raise invalid("the line", row.problem)
        if len(row.cells) > len(self.keys):
            counts = f"has {len(row.cells)} cells, and the header has {len(self.keys)}"
            raise invalid("the line", f"{counts}; put a text that has the separator in double quotes")
        given: dict[str, Any] = {}
        for index, (name, key, text) in enumerate(zip(self.header.cells, self.keys, row.cells, strict=False)):
            if text and key:
                given[key] = parse_cell(key, text)
            elif text:
                given.setdefault("metadata", {})[name or f"column {index + 1}"] = text
        if "prompt" in self.keys and not given.keys() & {"prompt", "images", "mask", "control"}:
            raise invalid("prompt", "is empty")
        return given


def trimmed(text: str) -> str:
    return text.removeprefix("\N{BYTE ORDER MARK}").strip()  # concatenated files have a BOM at the start of each


def _find_header(text: str, separator: str, within: int) -> Row | None:
    """A header has a column `prompt` or, for a model that takes none, a `seed` or `images` and nothing but options."""
    rows = list(islice(_read_rows(text, separator), within))
    for row in rows:
        if "prompt" in map(key_of, row.cells):
            return row
    keys = [key_of(name) for row in rows[:1] for name in row.cells if name]
    return rows[0] if ("seed" in keys or "images" in keys) and all(keys) else None


def _read_rows(text: str, separator: str) -> Iterator[Row]:
    """Yields the rows that are not empty. It is strict, or a stray quote would swallow the rows after it unseen."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # a request has limits of its own
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = [trimmed(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            extent = f", so all up to line {reader.line_num} is left out" if reader.line_num > line else ""
            yield Row(line, [], f'has a quote that does not end its cell{extent}; inside quotes, write " as ""')
            continue
        if any(cells):
            yield Row(line, cells)
