"""`baton status`."""

import dataclasses
import json
import time
from typing import Annotated

import grpc
from rich.console import Console
from rich.table import Column, Table
from typer import Option

from baton.cli import options
from baton.client import DEFAULT_TARGET, Client
from baton.errors import BatonError, check_range
from baton.events import Model
from baton.logs import printable


def status(
    target: Annotated[str, Option(envvar="BATON_TARGET", help="The gateway's HOST:PORT.")] = DEFAULT_TARGET,
    wait: Annotated[float, Option(help="Seconds to wait for every stage to be ready.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Show the models and their workers. Exits with 0 when every stage is ready."""
    check_range("--wait", wait, 0, float("inf"))
    deadline = time.monotonic() + wait
    with Client(target) as client:
        models, problem = _look(client)
        while problem and time.monotonic() < deadline:
            time.sleep(0.1)
            models, problem = _look(client)
    if as_json:
        print(json.dumps({"ready": problem is None, "models": [dataclasses.asdict(model) for model in models]}))
    elif models:
        titles = ("model", "pipeline", "stage", "state", "device", "dtype", "running", "waiting")
        table = Table(*(Column(title, overflow="fold") for title in titles), box=None, padding=(0, 1, 0, 0))
        for model in models:
            for replica in model.replicas:
                cells = (
                    model.alias,
                    model.pipeline,
                    replica.stage,
                    replica.problem or "ready",
                    replica.device,
                    replica.dtype,
                )
                table.add_row(*map(printable, cells), str(replica.running), str(replica.waiting))
        Console(markup=False, emoji=False, highlight=False).print(table)
    if problem:
        raise problem


def _look(client: Client) -> tuple[list[Model], BatonError | None]:
    try:
        models = client.models(timeout=10)
    except BatonError as error:
        return [], error
    for model in models:
        if not model.ready:
            reasons = "; ".join(replica.problem for replica in model.replicas if replica.problem)
            return models, BatonError(grpc.StatusCode.UNAVAILABLE, f"model {model.alias!r} is not ready: {reasons}")
    return models, None
