"""`baton usage`."""

import csv
import json
import math
import re
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from baton.cli import options
from baton.config.folders import default_database
from baton.config.settings import read_stack
from baton.errors import invalid
from baton.telemetry.logs import printable

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_WHEN = "a date or a time in ISO's form, in UTC unless it says otherwise, or an age such as 24h or 7d"


def usage(
    since: Annotated[str | None, Option(help=f"The start: {_WHEN}.")] = None,
    until: Annotated[str | None, Option(help="The end, which is left out. Default: now.")] = None,
    by: Annotated[Literal["key", "model"], Option(help="What to sum by.")] = "key",
    jobs: Annotated[
        str | None, Option(envvar="BATON_JOBS", help="The server's database. Default: its default.")
    ] = None,
    config: Annotated[
        Path | None, Option(envvar="BATON_CONFIG", help="The stack file that names the database.")
    ] = None,
    as_json: options.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Sum who used what, from the jobs' database."""
    from baton.database.sums import COLUMNS, sum_usage  # SQLAlchemy is slow to import

    if as_json and as_csv:
        raise invalid("--csv", "cannot go with --json")
    start, end = _moment("--since", since) if since else 0, _moment("--until", until) if until else math.inf
    if config and not jobs:
        stack = read_stack(config)
        jobs = stack.jobs or default_database(stack.port)
    sums = sum_usage(jobs or default_database(), by, start, end)
    if as_json:
        return print(json.dumps(sums))
    if as_csv:
        rows = ([_as_text(name), *own.values()] for name, own in sums.items())
        return csv.writer(sys.stdout).writerows([[by, *COLUMNS], *rows])
    table = [[by, *COLUMNS], *([printable(name) or "(no key)", *map(str, own.values())] for name, own in sums.items())]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _moment(flag: str, text: str) -> float:
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return time.time() - float(age[1]) * _UNITS_S[age[2]]
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise invalid(flag, f"must be {_WHEN}, got {text[:40]!r}") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _as_text(cell: str) -> str:
    """A spreadsheet would take such a cell for a formula. The apostrophe tells it that this is text."""
    return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
