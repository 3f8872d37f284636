"""`baton generate --prompts`: the progress bar, the bad lines and the summary."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import grpc
import typer
from rich import progress
from rich.console import Console

from baton.cli import options
from baton.cli.batch.folder import RESULTS, open_folder
from baton.cli.batch.prompts import PromptFile
from baton.cli.batch.run import Batch
from baton.cli.batch.sources import find_sources
from baton.client.requests import build_request
from baton.config.options import Options
from baton.config.request_checks import check_partial
from baton.errors import BatonError, invalid
from baton.telemetry.logs import printable


def run_file(
    context: typer.Context,
    path: Path,
    output: Path,
    shared: Options,
    concurrency: int,
    name_by: str | None,
    as_json: bool,
) -> None:
    check_partial(build_request("", shared))  # first, so that a bad flag is not blamed on every line
    file = PromptFile.read(path)
    if output.is_file():
        raise invalid("--output", f"must be a folder with --prompts, and {output} is a file")
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    for hint in file.hints():
        console.print(f"hint: {printable(hint)}", style="yellow")
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = progress.Progress("prompts", *columns, console=console)
    task = bar.add_task("", total=len(file.lines))
    failures: list[dict[str, Any]] = []

    def report(number: int, error: BatonError | None) -> None:
        bar.advance(task)
        if error:
            failures.append({"line": number, "code": error.code.name, "message": str(error)})
            console.print(printable(f"{path}, line {number}: {' '.join(str(error).split())}"), style="red")

    source_of = find_sources(context, shared.get("model") or "")
    with open_folder(output) as folder:
        batch = Batch(file, folder, shared, source_of, report, name_by)
        try:
            if jobs := batch.plan():
                with options.gateway_access(context) as access:
                    bar.reset(task, completed=batch.counts.total())  # so that skipped lines do not skew the ETA
                    with bar:
                        asyncio.run(batch.run(jobs, access, concurrency))
        finally:
            counts = {name: batch.counts[name] for name in ("done", "skipped", "failed")}
            left = len(file.lines) - batch.counts.total()
            summary = "{done} done, {skipped} done before, {failed} failed".format(**counts)
            print(f"{summary}, {left} left; the same command goes on from here" if left else summary, file=sys.stderr)
    failures.sort(key=lambda failure: failure["line"])
    print(
        json.dumps(counts | {"results": str(output / RESULTS), "failures": failures}) if as_json else output / RESULTS
    )
    if failures:
        numbers = ", ".join(str(failure["line"]) for failure in failures[:20]) + (", …" if len(failures) > 20 else "")
        raise BatonError(grpc.StatusCode[failures[0]["code"]], f"these lines of {path} failed: {numbers}")
