"""`baton serve`, `baton gateway` and `baton worker`."""

import importlib
import os
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from typer import Argument, Option

from baton.cli import abilities, options
from baton.cli.options import (
    CACHE_FLAGS,
    ENGINE_FLAGS,
    STEP_CACHE_FLAGS,
    given_flags,
    named_adapters,
    named_components,
    named_controlnets,
    split_pairs,
    with_flags,
)
from baton.cli.service_flags import GATEWAY_FLAGS, SERVICE_FLAGS
from baton.cli.stacks import build_stack, parse_defaults
from baton.config.settings import (
    EngineSettings,
    GatewaySettings,
    ModelSettings,
    Place,
    ServiceSettings,
    Stack,
    WorkerSettings,
)
from baton.config.stack_changes import StackChanges
from baton.config.topology import ROLES, Kind, Role
from baton.errors import invalid
from baton.launch.launcher import launch
from baton.launch.placement import local_workers
from baton.launch.process import LauncherLink, run_service
from baton.rpc.channels import DEFAULT_PORT
from baton.telemetry import logs
from baton.telemetry.logs import printable

_WORKER_PORTS = {"ar": DEFAULT_PORT + 1, "dit": DEFAULT_PORT + 2, "encoder": DEFAULT_PORT + 3}
_WORKER_PORTS |= {"prompt": _WORKER_PORTS["ar"], "image": _WORKER_PORTS["dit"]}


@with_flags(SERVICE_FLAGS, GATEWAY_FLAGS, STEP_CACHE_FLAGS, ENGINE_FLAGS, CACHE_FLAGS)
def serve(
    model: options.ModelArgument = None,
    revision: options.Revision = None,
    pipeline: options.Pipeline = None,
    config: options.Config = None,
    replicas: Annotated[list[str] | None, Option(envvar="BATON_REPLICAS", help="STAGE=N; repeatable.")] = None,
    adapter: options.Adapters = None,
    adapter_dir: options.AdapterDir = None,
    controlnet: options.Controlnets = None,
    component: options.Components = None,
    default: options.Defaults = None,
    idle_seconds: Annotated[
        float | None,
        Option(envvar="BATON_IDLE_SECONDS", help="Load each model on demand, and unload it when idle for so long."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the memory plan and the tasks; start nothing.")] = False,
    **flags: Any,
) -> None:
    """Start a gateway (on port 50051 by default) and its workers."""
    counts = {stage: {"replicas": count} for stage, count in split_pairs("--replicas", "STAGE=N", replicas)}
    server = given_flags(SERVICE_FLAGS | GATEWAY_FLAGS | CACHE_FLAGS, flags)
    engine = given_flags(ENGINE_FLAGS, flags)
    step_cache = given_flags(STEP_CACHE_FLAGS, flags)
    build = partial(
        build_stack,
        model,
        pipeline,
        config,
        server,
        engine,
        counts,
        step_cache,
        adapters=named_adapters(adapter),
        defaults=parse_defaults(default),
        revision=revision,
        controlnets=named_controlnets(controlnet),
        components=named_components(component),
        adapter_dir=adapter_dir,
        idle_seconds=idle_seconds,
    )
    changes = StackChanges(config, build)
    logs.configure("launcher", changes.first.log_level)
    if dry_run:
        return _print_plan(changes.first)
    with suppress(KeyboardInterrupt), launch(changes.first) as local:
        local.watch(changes)


def _print_plan(stack: Stack) -> None:
    dry_run = importlib.import_module("baton_services.runtime.dry_run")  # only this needs the workers' code here
    wanted = local_workers(stack)
    on_demand = [alias for alias, model in stack.models.items() if model.idle_seconds is not None]
    always = [own for own in wanted if own.alias not in on_demand]
    # A model that loads on demand must fit beside those that stay, but not beside the others of its kind.
    for number, alias in enumerate(on_demand or [""]):
        if len(on_demand) > 1:
            print(("\n" if number else "") + printable(f"With {alias} loaded:"))
        together = always + [own for own in wanted if own.alias == alias]
        dry_run.print_plan(together, lambda name, dit: abilities.of_planned(name, stack.models[name], dit))


@with_flags(SERVICE_FLAGS, GATEWAY_FLAGS, STEP_CACHE_FLAGS)
def gateway(
    model: options.ModelArgument = None,
    revision: options.Revision = None,
    worker: Annotated[
        list[str] | None, Option(envvar="BATON_WORKERS", help="STAGE=[dns:///]HOST:PORT; repeatable.")
    ] = None,
    pipeline: options.Pipeline = None,
    config: options.Config = None,
    default: options.Defaults = None,
    supervised: options.Supervised = False,
    **flags: Any,
) -> None:
    """Run only a gateway (on port 50051 by default), in front of workers that run elsewhere."""
    if supervised:
        launcher = LauncherLink()
        run_service(GatewaySettings.model_validate_json(launcher.settings), launcher, changes=launcher)
    by_stage: dict[str, dict[str, Any]] = {}
    for stage, address in split_pairs("--worker", "STAGE=HOST:PORT", worker):
        by_stage.setdefault(stage, {"addresses": []})["addresses"].append(address)
    server = given_flags(SERVICE_FLAGS | GATEWAY_FLAGS, flags)
    step_cache = given_flags(STEP_CACHE_FLAGS, flags)
    defaults = parse_defaults(default)

    def build() -> GatewaySettings:
        stack = build_stack(
            model, pipeline, config, server, {}, by_stage, step_cache, defaults=defaults, revision=revision
        )
        settings = GatewaySettings.model_validate(stack.model_dump(exclude_unset=True))
        settings.check_addresses()
        return settings

    changes = StackChanges(config, build)
    run_service(changes.first, changes=changes)


@with_flags(SERVICE_FLAGS, ENGINE_FLAGS, CACHE_FLAGS)
def worker(
    kind: Annotated[
        Literal[Kind, Role],
        Argument(help="The kind of stage. prompt is the model's ar or encoder, and image its dit, if it has one."),
    ],
    model: options.ModelArgument = None,
    revision: options.Revision = None,
    stage: Annotated[
        str | None, Option(envvar="BATON_STAGE", help="The stage's id, for a model with several of this kind.")
    ] = None,
    own_prefix: Annotated[
        bool, Option("--own-prefix", envvar="BATON_OWN_PREFIX", help="For dit with no AR stage.")
    ] = False,
    stock: Annotated[
        bool, Option("--stock", envvar="BATON_STOCK", help="Run diffusers' own pipeline, for --pipeline stock.")
    ] = False,
    adapter: options.Adapters = None,
    adapter_dir: options.AdapterDir = None,
    controlnet: options.Controlnets = None,
    component: options.Components = None,
    supervised: options.Supervised = False,
    **flags: Any,
) -> None:
    """Run only one worker (on port 50052 for ar or prompt, 50053 for dit or image, and 50054 for encoder)."""
    if supervised:
        launcher = LauncherLink()
        run_service(WorkerSettings.model_validate_json(launcher.settings), launcher)
    if own_prefix and kind not in ("dit", "image"):
        raise invalid("--own-prefix", "is for a dit worker")
    cache = given_flags(CACHE_FLAGS, flags)
    server = {"port": _WORKER_PORTS[kind]} | given_flags(SERVICE_FLAGS, flags)
    of_model = ModelSettings(
        model=model,
        revision=revision,
        pipeline="stock" if stock else None,
        controlnets=named_controlnets(controlnet),
        components=named_components(component),
    )
    own_kind = _kind_in_role(kind, of_model) if kind in ROLES else kind
    if own_kind is None:
        run_service(ServiceSettings(**server))
    settings = WorkerSettings(
        kind=own_kind,
        stage=stage,
        model=model,
        revision=revision,
        own_prefix=own_prefix,
        stock=stock,
        adapters=named_adapters(adapter),
        adapter_dir=adapter_dir,
        controlnets=of_model.controlnets,
        components=of_model.components,
        **_under_torchrun(given_flags(ENGINE_FLAGS, flags)),
        **cache,
        **server,
    )
    if cache and not settings.reads_tokens:
        raise invalid(min(cache), "is for a worker that reads prompts: ar, encoder, or dit with --own-prefix")
    settings.check_cache()
    run_service(settings)


def _kind_in_role(role: str, model: ModelSettings) -> Kind | None:
    return next((stage.kind for stage in model.open()[1].chain if stage.kind in ROLES[role]), None)


def _under_torchrun(engine: dict[str, Any]) -> dict[str, Any]:
    """Adds this process's rank to the engine's settings, when torchrun has started the ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return engine
    size, rank, here, local = (
        int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
    )
    asked = EngineSettings(**engine)
    tensor = engine.get("tensor_parallel", max(1, size // asked.world_size))  # by default, it takes the rest
    if (needed := tensor * asked.guidance_parallel * asked.sequence_parallel) != size:
        raise invalid(
            "--tensor-parallel", f"is {tensor}, for {needed} ranks, and torchrun has started {size} processes"
        )
    place = Place(rank=rank, local_rank=local, local_ranks=here, rendezvous="env://")
    return engine | {"tensor_parallel": tensor, "place": place}
