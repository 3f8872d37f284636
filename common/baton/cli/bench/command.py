"""`baton bench`: a fixed number of callers, each of which sends its next request when its last one ends."""

import asyncio
import json
import os
import re
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

from baton.cli import options
from baton.cli.bench.plot import draw
from baton.cli.sample_prompts import prompt_for
from baton.client.clients import AsyncClient
from baton.client.events import Result
from baton.config.options import Options
from baton.errors import BatonError, invalid

_MAX_CONCURRENCY = 10_000
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@options.with_flags(options.REQUEST_FLAGS, options.CLIENT_FLAGS, options.CONTROLNET_FLAGS)
def bench(
    context: typer.Context,
    concurrency: Annotated[str, typer.Option(help="Requests in flight. A list such as 1,2,4,8 is a sweep.")] = "4",
    requests: Annotated[
        int | None, typer.Option(min=1, help="Requests at each concurrency. Default: twice as many, and 32 at least.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The first request's seed. The others count up from it.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Draw throughput against latency: a PNG, SVG or PDF file.")] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Measure throughput and latency. Each request has its own prompt and seed."""
    levels = _parse_levels(concurrency)
    shared = options.request_options(flags)
    if len(levels) > 1 and requests and requests < max(levels):
        raise invalid("--requests", f"is {requests}, too few to have {max(levels)} in flight")
    if plot and not (plot.suffix.lower() in _PLOT_SUFFIXES and os.access(plot.parent, os.W_OK)):
        raise invalid("--plot", f"must end in {', '.join(_PLOT_SUFFIXES)}, in a folder that can be written, got {plot}")
    reports = []
    failures: list[BatonError] = []
    first = 0  # the number of the next request
    with options.gateway_access(context) as access:
        if len(levels) > 1:  # a warm-up request, so that the first level is not slower than the others
            asyncio.run(_run(access, 1, range(1), seed, shared))
            first = 1
        for level in levels:
            numbers = range(first, first + (requests or max(32, 2 * level)))
            first = numbers.stop
            report, failed = asyncio.run(_run(access, level, numbers, seed, shared))
            reports.append(report)
            failures += failed
            if not as_json and report["failed"] < report["requests"]:
                print(_describe(report), flush=True)
    if as_json:
        print(json.dumps({"sweep": reports} if len(levels) > 1 else reports[0]))
    if plot and (measured := [report for report in reports if report["failed"] < report["requests"]]):
        draw(measured, plot)
    if failures:
        total = sum(report["requests"] for report in reports)
        raise BatonError(failures[0].code, f"{len(failures)} of {total} requests failed; the first: {failures[0]}")


def _parse_levels(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not (words and all(re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= _MAX_CONCURRENCY for word in words)):
        raise invalid("--concurrency", f"must be one or more numbers from 1 to {_MAX_CONCURRENCY}, got {text[:40]!r}")
    return sorted(set(map(int, words)))


def _describe(report: dict[str, Any]) -> str:
    return (
        "{requests} requests, {concurrency} at a time, {failed} failed: {requests_per_s:.2f} requests/s, "
        "{tokens_per_s:.1f} tokens/s, p50 {latency_s[p50]:.3f} s, p99 {latency_s[p99]:.3f} s"
    ).format(**report)


async def _run(
    access: dict[str, Any], concurrency: int, numbers: range, seed: int, shared: Options
) -> tuple[dict[str, Any], list[BatonError]]:
    waiting, requests = iter(numbers), len(numbers)
    latencies: list[float] = []
    failures: list[BatonError] = []
    tokens = 0

    async def caller() -> None:
        nonlocal tokens
        for number in waiting:
            sent = time.perf_counter()
            try:
                prompt = prompt_for(number) if takes_prompt else ""
                result: Result = await client.generate(prompt, **(shared | {"seed": seed + number}))
                latencies.append(time.perf_counter() - sent)
                tokens += result.usage.completion_tokens
            except BatonError as error:
                failures.append(error)
            bar.advance(task)

    async with AsyncClient(**access) as client:
        models = await client.models()
        model = next((model for model in models if model.alias == shared.get("model")), models[0])
        # So that no request's time includes connecting or loading.
        model = next(own for own in await client.models(load=model.alias) if own.alias == model.alias)
        takes_prompt = "unconditional" not in model.tasks
        console = Console(stderr=True)
        with Progress(console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal) as bar:
            task = bar.add_task(f"{concurrency} at a time", total=requests)
            started = time.perf_counter()
            await asyncio.gather(*(caller() for _ in range(concurrency)))
            seconds = time.perf_counter() - started
    percentiles = {f"p{q}": float(np.percentile(latencies, q)) if latencies else None for q in (50, 99)}
    report = {"requests": requests, "concurrency": concurrency, "failed": len(failures), "duration_s": seconds}
    rates = {"requests_per_s": len(latencies) / seconds, "tokens_per_s": tokens / seconds}
    return report | rates | {"latency_s": percentiles}, failures
