"""`baton generate`."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import PIL.Image
import rich.progress
import typer
from rich.console import Console

from baton.cli import options, records
from baton.cli.batch.command import run_file
from baton.client.clients import Client
from baton.client.events import Event, Notice, Progress, Result, TextDelta
from baton.client.requests import build_request
from baton.config.limits import parse_format
from baton.config.options import Options
from baton.config.request_checks import check_limits, has_pictures
from baton.errors import invalid
from baton.telemetry.logs import printable

_CONCURRENCY = 8  # fills a DiT worker's batch
_OUTPUT_HELP = "Default: baton-SEED.png. Several images are numbered from 1. With --prompts, a folder."


@options.with_flags(options.REQUEST_FLAGS, options.CLIENT_FLAGS, options.CONTROLNET_FLAGS)
def generate(
    context: typer.Context,
    prompt: Annotated[
        str | None, typer.Argument(help="What to draw or answer, for a model that takes a prompt.", show_default=False)
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="In place of PROMPT: a text, CSV, TSV or JSON Lines file of them.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help=f"With --prompts: requests in flight. Default: {_CONCURRENCY}."),
    ] = None,
    name_by: Annotated[
        str | None, typer.Option(help="With --prompts: the column that names the files, such as sku. Default: id.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: a random one.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Names the request in the logs.")] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Turn a prompt, or a file of them, into pictures or, in a text pipeline, answers."""
    request = options.request_options(flags)
    request["seed"], request["request_id"] = seed, request_id
    if prompts is None:
        if concurrency or name_by:
            raise invalid("--concurrency" if concurrency else "--name-by", "would do nothing without --prompts")
        return _generate_one(context, prompt, request, output, as_json)
    if prompt is not None or request_id:
        raise invalid(
            "--prompts", f"cannot go with {'--request-id' if request_id else 'PROMPT'}, which is for one request"
        )
    if output is None:
        raise invalid("--output", "is missing; with --prompts it names the folder for the results")
    run_file(context, prompts, output, request, concurrency or _CONCURRENCY, name_by, as_json)


def _generate_one(
    context: typer.Context, given: str | None, request: Options, output: Path | None, as_json: bool
) -> None:
    prompt = given or ""
    if output:
        _check_output(output, request)
    if not context.params["target"]:
        message = build_request(prompt, request)
        check_limits(message)  # early, since loading a model is slow
        source = context.get_parameter_source("controlnets")
        if source and source.name == "COMMANDLINE" and not message.control:
            raise invalid("--controlnet", "would do nothing without --control")
        if not has_pictures(message):  # with one, some models need no prompt
            options.check_local_prompt(context.params, given)
    with options.gateway_access(context) as access, Client(**access) as client:
        result = _show(client.stream(prompt, **request))

    paths = []
    asked = {"prompt": prompt, "settings": records.settings_of(request), "served": options.served(context.params)}
    for index, image in enumerate(result.images):
        path = output or Path(f"baton-{result.seed}.{image.mime_type.removeprefix('image/')}")
        if len(result.images) > 1:
            path = path.with_stem(f"{path.stem}-{index + 1}")
        paths.append(str(path if output else _free_name(path)))
        replace(image, data=records.with_metadata(image, asked, result, index)).save(paths[-1])
    if paths:
        facts = [f"{image.width}x{image.height}", f"seed {result.seed}", f"{result.timings.total_s:.2f} s"]
        if result.step_cache or result.steps.computed < result.steps.total:
            facts.append(f"{result.steps.computed:.3g} of {result.steps.total} steps computed")
        print(*facts, sep=", ", file=sys.stderr)
    if output and not result.images:
        print(f"hint: this pipeline draws nothing, so {output} was not written", file=sys.stderr)
    if as_json:
        print(json.dumps(records.summary(result, paths)))
    elif paths:
        print(*paths, sep="\n")
    elif not (sys.stdout.isatty() and sys.stderr.isatty()):  # a terminal has already shown the streamed text
        print(printable(result.text) if sys.stdout.isatty() else result.text)


def _check_output(path: Path, request: Options) -> None:
    """Checks that `--output` can be written as an image.

    With a quality, the file's extension sets the format that the server encodes. Otherwise the server's PNG is
    converted here.
    """
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise invalid("--output", f"cannot write a file at {path}")
    named = PIL.Image.registered_extensions().get(path.suffix.lower(), "")
    if named not in PIL.Image.SAVE:
        raise invalid("--output", f"must end in an image format, such as .png, .jpg or .webp, got {path.name!r}")
    if (wanted := request.get("format")) and parse_format(wanted) != named.lower():
        raise invalid("--output", f"names the format {named.lower()}, and --format is {wanted}")
    if "quality" in request:
        request["format"] = named


def _free_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{i}") if i > 1 else path for i in count(1))
    return next(name for name in names if not name.exists())


def _show(events: Iterable[Event]) -> Result:
    """Streams the text, and then a progress bar, to stderr."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        "drawing",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    bar = rich.progress.Progress(*columns, console=console)
    part = None
    with ExitStack() as display:
        for event in events:
            if part and not (isinstance(event, TextDelta) and (event.part == part or not event.text)):
                console.print()
                part = None
            match event:
                case Notice(message):
                    console.print(f"hint: {printable(message)}", style="yellow")
                case TextDelta(text) if text:
                    if part is None:
                        part = event.part
                        console.print(f"{part}: ", style="bold", end="")
                    console.print(printable(text), end="")
                case Progress(step, total):
                    if not bar.tasks:
                        display.enter_context(bar).add_task("", total=total)
                    bar.update(bar.task_ids[0], completed=step)
    assert isinstance(event, Result)
    return event
