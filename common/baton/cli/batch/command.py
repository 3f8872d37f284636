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
from baton.client.clients import Client
from baton.client.requests import build_request
from baton.config.options import Options
from baton.config.request_checks import check_limits
from baton.errors import BatonError, invalid, unavailable
from baton.telemetry.logs import printable


def run_file(
    context: typer.Context, path: Path, output: Path, shared: Options, concurrency: int, as_json: bool
) -> None:
    check_limits(build_request("", shared))  # first, so that a bad flag is not blamed on every line
    file = PromptFile.read(path)
    if output.is_file():
        raise invalid("--output", f"must be a folder with --prompts, and {output} is a file")
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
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

    sources = _sources(context, shared.get("model") or "")
    with open_folder(output, options.served(context.params)) as folder:
        batch = Batch(file, folder, shared, sources, report)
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


def _sources(context: typer.Context, default_alias: str) -> dict[str, str]:
    """Identifies each model, for the job keys. The result is by alias, with "" for the default.

    A gateway's models are identified by their weights. A local one is identified by its absolute path, so that it need
    not be loaded.
    """
    flags = context.params
    if not flags["target"]:
        folders = (Path(source) for source in (flags["model"], flags["adapter"]) if source)
        whole = [str(path.resolve() if path.exists() else path) for path in folders]
        return {"": json.dumps([options.served(flags), whole], sort_keys=True)}
    with options.gateway_access(context) as access, Client(**access) as client:
        models = client.models()
    sources = {model.alias: model.identity and f"{model.identity} {model.pipeline}" for model in models}
    if sources.get(default_alias or models[0].alias) == "":
        raise unavailable("the model's workers are not ready; `baton status --wait SECONDS` waits for them")
    return sources | {"": sources[models[0].alias]}
