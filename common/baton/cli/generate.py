"""`baton generate`."""

import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import PIL.Image
import rich.progress
import typer
from rich.console import Console

from baton.cli import options
from baton.client import Client, build_request
from baton.errors import invalid
from baton.events import Event, Notice, Progress, Result, TextDelta
from baton.limits import check_limits
from baton.logs import printable


@options.with_flags(options.REQUEST_FLAGS, options.CLIENT_FLAGS)
def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="What to draw or answer.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: baton-SEED.png.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: a random one.")] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Turn a prompt into a picture or, in a text pipeline, an answer."""
    request = options.request_options(flags)
    request["seed"] = seed
    if not flags["target"]:
        check_limits(build_request(prompt, request))  # before a model is loaded for nothing
    if output:
        _check_output(output)
    with options.gateway_address(context) as address, Client(address) as client:
        result = _show(client.stream(prompt, **request))

    paths = []
    for image in result.images:
        paths.append(str(output or _free_name(result.seed)))
        image.save(paths[-1])
        print(f"{image.width}x{image.height}, seed {result.seed}, {result.timings.total_s:.2f} s", file=sys.stderr)
    if output and not result.images:
        print(f"hint: this pipeline draws nothing, so {output} was not written", file=sys.stderr)
    if as_json:
        sizes = [{"width": image.width, "height": image.height} for image in result.images]
        print(json.dumps(dataclasses.asdict(result) | {"images": paths} | (sizes[0] if sizes else {})))
    elif paths:
        print(*paths, sep="\n")
    elif not (sys.stdout.isatty() and sys.stderr.isatty()):  # or the terminal has just shown it
        print(printable(result.text) if sys.stdout.isatty() else result.text)


def _check_output(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise invalid("--output", f"cannot write a file at {path}")
    if PIL.Image.registered_extensions().get(path.suffix.lower()) not in PIL.Image.SAVE:
        raise invalid("--output", f"must end in an image format, such as .png, .jpg or .webp, got {path.name!r}")


def _free_name(seed: int) -> Path:
    names = (Path(f"baton-{seed}-{i}.png" if i > 1 else f"baton-{seed}.png") for i in count(1))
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
