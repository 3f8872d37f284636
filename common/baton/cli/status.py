"""`baton status`."""

import dataclasses
import json
import sys
import time
from typing import Annotated, Any

import grpc
from rich.console import Console
from rich.table import Column, Table
from typer import Option

from baton.cli import abilities, options
from baton.client.clients import DEFAULT_TARGET, Client
from baton.client.events import Model
from baton.errors import BatonError, check_range, unavailable
from baton.telemetry.logs import printable


@options.with_flags(options.ACCESS_FLAGS)
def status(
    target: Annotated[str, Option(envvar="BATON_TARGET", help="The gateway's HOST:PORT.")] = DEFAULT_TARGET,
    wait: Annotated[float, Option(help="Seconds to wait for every stage to be ready.")] = 0,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Show the models, what they do, and their workers. Exits with 0 when every stage is ready."""
    check_range("--wait", wait, 0, float("inf"))
    deadline = time.monotonic() + wait
    with Client(**options.access(flags | {"target": target})) as client:
        models, problem = _poll(client)
        while problem and problem.code != grpc.StatusCode.UNAUTHENTICATED and time.monotonic() < deadline:
            time.sleep(0.1)
            models, problem = _poll(client)
    if as_json:
        print(json.dumps({"ready": problem is None, "models": [dataclasses.asdict(model) for model in models]}))
    elif models:
        console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
        console.print(_table(models))
        for model in models:
            console.print(printable(f"\n{abilities.of_served(model)}"))
    if problem:
        raise problem


def _table(models: list[Model]) -> Table:
    titles = ("model", "stage", "replica", "address", "device", "running", "waiting", "capacity", "state", "backends")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, padding=(0, 1, 0, 0))
    for model in models:
        for r in model.replicas:
            cells = (r.stage, r.number, r.address, f"{r.device} {r.dtype}", r.running, r.waiting, r.capacity)
            backends = ", ".join(f"{job}: {name}" for job, name in sorted(r.backends.items()))
            table.add_row(*(printable(str(cell)) for cell in (model.alias, *cells, r.problem or "ready", backends)))
    return table


def _poll(client: Client) -> tuple[list[Model], BatonError | None]:
    try:
        models = client.models(timeout=10)
    except BatonError as error:
        return [], error
    for model in models:
        if not model.ready:
            reasons = "; ".join(replica.problem for replica in model.replicas if replica.problem)
            return models, unavailable(f"model {model.alias!r} is not ready: {reasons}")
    return models, None
