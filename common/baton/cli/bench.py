"""`baton bench`: a fixed number of callers, each of which sends its next request when its last one ends."""

import asyncio
import json
import time
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

from baton.cli import options
from baton.client import AsyncClient
from baton.errors import BatonError
from baton.events import Result
from baton.requests import Options

_OBJECTS = ["cat", "fox", "panda", "frog", "rocket", "house", "robot", "lemon", "ghost", "mushroom", "lion"]
_SETTINGS = ["in a meadow", "in the desert", "by the sea", "at night", "in the snow", "at sunset"]


@options.with_flags(options.REQUEST_FLAGS, options.CLIENT_FLAGS)
def bench(
    context: typer.Context,
    concurrency: Annotated[int, typer.Option(min=1, max=10_000, help="Requests in flight.")] = 4,
    requests: Annotated[int, typer.Option(min=1, help="Requests in all.")] = 32,
    seed: Annotated[int, typer.Option(help="The first request's seed. The others count up from it.")] = 0,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Measure throughput and latency. Each request has its own prompt and seed."""
    with options.gateway_access(context) as access:
        report, failures = asyncio.run(_run(access, concurrency, requests, seed, options.request_options(flags)))
    if as_json:
        print(json.dumps(report))
    elif len(failures) < requests:
        latency = report["latency_s"]
        print(f"{requests} requests, {concurrency} at a time, {len(failures)} failed")
        print(f"{report['requests_per_s']:.2f} requests/s, {report['tokens_per_s']:.1f} tokens/s")
        print(f"latency: p50 {latency['p50']:.3f} s, p99 {latency['p99']:.3f} s")
    if failures:
        raise BatonError(failures[0].code, f"{len(failures)} of {requests} requests failed; the first: {failures[0]}")


def prompt_for(number: int) -> str:
    """The lists' lengths have no common factor, so the pairs repeat only after all have come."""
    prompt = f"a {_OBJECTS[number % len(_OBJECTS)]} {_SETTINGS[number % len(_SETTINGS)]}"
    return prompt if number < len(_OBJECTS) * len(_SETTINGS) else f"{prompt} {number}"


async def _run(
    access: dict[str, Any], concurrency: int, requests: int, seed: int, shared: Options
) -> tuple[dict[str, Any], list[BatonError]]:
    numbers = iter(range(requests))
    latencies: list[float] = []
    failures: list[BatonError] = []
    tokens = 0

    async def caller() -> None:
        nonlocal tokens
        for number in numbers:
            sent = time.perf_counter()
            try:
                result: Result = await client.generate(prompt_for(number), **(shared | {"seed": seed + number}))
                latencies.append(time.perf_counter() - sent)
                tokens += result.usage.completion_tokens
            except BatonError as error:
                failures.append(error)
            bar.advance(task)

    async with AsyncClient(**access) as client:
        await client.models()  # connects, so that the first request's time does not include that
        console = Console(stderr=True)
        with Progress(console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal) as bar:
            task = bar.add_task("requests", total=requests)
            started = time.perf_counter()
            await asyncio.gather(*(caller() for _ in range(concurrency)))
            seconds = time.perf_counter() - started
    percentiles = {f"p{q}": float(np.percentile(latencies, q)) if latencies else None for q in (50, 99)}
    report = {"requests": requests, "concurrency": concurrency, "failed": len(failures), "duration_s": seconds}
    rates = {"requests_per_s": len(latencies) / seconds, "tokens_per_s": tokens / seconds}
    return report | rates | {"latency_s": percentiles}, failures
