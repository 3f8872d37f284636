"""Shows a request's events as they come, and saves its result."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import PIL.Image
import rich.progress
from rich.console import Console

from baton.cli import records
from baton.client.events import Event, Notice, Progress, Result, TextDelta
from baton.errors import invalid
from baton.telemetry.logs import printable


def format_of(path: Path) -> str:
    """Checks that `--output` can be written, and returns the format that its extension names."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise invalid("--output", f"cannot write a file at {path}")
    if common := {".png": "png", ".jpg": "jpeg", ".webp": "webp", ".mp4": "mp4"}.get(path.suffix.lower()):
        return common  # without loading all of Pillow's formats
    named = PIL.Image.registered_extensions().get(path.suffix.lower(), "")
    if named not in PIL.Image.SAVE:
        raise invalid(
            "--output", f"must end in an image format, such as .png, .jpg or .webp, or in .mp4, got {path.name!r}"
        )
    return named.lower()


def save(result: Result, asked: dict[str, Any], output: Path | None, as_json: bool) -> None:
    paths = []
    for index, image in enumerate(result.images):
        path = output or Path(f"baton-{result.seed}.{image.mime_type.partition('/')[2]}")
        if len(result.images) > 1:
            path = path.with_stem(f"{path.stem}-{index + 1}")
        paths.append(str(path if output else _free_name(path)))
        replace(image, data=records.with_metadata(image, asked, result, index)).save(paths[-1])
    if paths:
        facts = [f"{image.width}x{image.height}", f"seed {result.seed}", f"{result.timings.total_s:.2f} s"]
        if image.frames:
            facts.insert(1, f"{image.frames} frames at {image.fps:g} a second")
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


def _free_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{i}") if i > 1 else path for i in count(1))
    return next(name for name in names if not name.exists())


def show(events: Iterable[Event]) -> Result:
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
