"""The flags that several commands share, and how they become a stack."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer
from pydantic import TypeAdapter, ValidationError
from typer import Argument, Option

from baton.client import requests
from baton.config import settings
from baton.config.checkpoint import Checkpoint
from baton.config.defaults import check_defaults
from baton.config.families import detect_family
from baton.config.options import OPTIONS, Options, json_or_text, names_in
from baton.config.options import Option as RequestOption
from baton.config.settings import STAGE_KINDS, ModelSettings, Stack, read_stack
from baton.config.step_caches import BACKENDS_HELP, backend_name
from baton.config.topology import ROLES, STOCK_PIPELINES
from baton.errors import describe_errors, invalid
from baton.launch.launcher import launch
from baton.telemetry import logs

Command = TypeVar("Command", bound=Callable[..., None])

LOCAL_ADAPTER, _MINIATURE = "adapter", "miniature"
_MODEL_HELP = "A folder or a hub name. Default: the bundled miniature."
ModelArgument = Annotated[str | None, Argument(envvar="BATON_MODEL", help=_MODEL_HELP, show_default=False)]
Revision = Annotated[
    str | None, Option(envvar="BATON_REVISION", help="A hub model's branch, tag or commit. Default: main.")
]
Pipeline = Annotated[str | None, Option(envvar="BATON_PIPELINE", help="Default: the model's own.")]
Config = Annotated[Path | None, Option(envvar="BATON_CONFIG", help="A stack file (YAML), in place of MODEL.")]
Dtype = Annotated[settings.Dtype | None, Option(envvar="BATON_DTYPE", help="Default: what is fast on the device.")]
Device = Annotated[
    str | None,
    Option(envvar="BATON_DEVICE", help="cpu, cuda, or GPUs such as cuda:0,1. Default: CUDA if there is one."),
]
LogLevel = Annotated[logs.LogLevel | None, Option(envvar="BATON_LOG_LEVEL", help="The least level to log.")]
Adapters = Annotated[
    list[str] | None, Option("--adapter", envvar="BATON_ADAPTERS", help="NAME=FOLDER of a LoRA; repeatable.")
]
Controlnets = Annotated[
    list[str] | None,
    Option("--controlnet", envvar="BATON_CONTROLNETS", help="NAME=SOURCE, a folder or a hub name; repeatable."),
]
AdapterDir = Annotated[
    str | None, Option(envvar="BATON_ADAPTER_DIR", help="A folder of LoRAs, which may change while serving.")
]
Components = Annotated[
    list[str] | None,
    Option("--component", envvar="BATON_COMPONENTS", help="NAME=FILE, in place of that network; repeatable."),
]
Defaults = Annotated[
    list[str] | None,
    Option("--default", envvar="BATON_DEFAULTS", help="OPTION=VALUE, for requests that leave it unset; repeatable."),
]
Supervised = Annotated[bool, Option("--supervised", hidden=True)]

Target = Annotated[
    str | None, Option(envvar="BATON_TARGET", help="A gateway's HOST:PORT. Default: start a local stack.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def flag(kind: Any, text: str, *names: str, envvar: str | None = None) -> Any:
    return Annotated[kind | None, Option(*names, help=text, envvar=envvar, show_default=False)]


def _flag_of(option: RequestOption) -> Any:
    spelling = [option.flag] if isinstance(option.flag, str) else []
    return flag(option.scalar, option.help, *spelling, envvar=option.env)


REQUEST_FLAGS = {
    "model": flag(str, f"With --target, an alias on that server. Otherwise: {_MODEL_HELP}"),
    **{name: _flag_of(option) for name, option in OPTIONS.items() if option.scalar and option.flag},
    # A command line has forms of its own for the lists and the mappings.
    "cache_config": flag(str, "Its settings, in JSON. Default: the calibrated ones.", envvar="BATON_CACHE_CONFIG"),
    "stop": flag(list[str], "End the text before this string; repeatable."),
    "stop_token_ids": flag(list[int], "End the text at this token; repeatable.", "--stop-token-id"),
    "images": flag(list[Path], "A picture to edit or to ask about; repeatable.", "--image"),
    "mask": flag(Path, OPTIONS["mask"].help),
    "control": flag(list[str], "NAME=FILE, a picture for the ControlNet of that name; repeatable."),
    "options": flag(list[str], "KEY=JSON, another argument of a stock pipeline; repeatable.", "--option"),
    "adapter": flag(str, "A LoRA adapter: with --target its name there, otherwise its folder or hub name."),
    "adapter_scale": flag(float, "Multiplies the adapter's update. Default: 1."),
}
STEP_CACHE_FLAGS = {
    "cache_backend": flag(str, f"The default step cache: {BACKENDS_HELP}.", envvar="BATON_CACHE_BACKEND"),
    "cache_config": REQUEST_FLAGS["cache_config"],
    "calibration": flag(str, "A folder that `baton calibrate -o` wrote.", envvar="BATON_CALIBRATION"),
}
ACCESS_FLAGS = {
    "api_key": flag(str, "The key that the gateway wants.", envvar="BATON_API_KEY"),
    "tls": flag(bool, "Use TLS, and trust the public authorities.", "--tls", envvar="BATON_TLS"),
    "tls_ca": flag(str, "Use TLS, and trust the authorities in this PEM file.", envvar="BATON_TLS_CA"),
}
_BUILD_FLAGS = {
    "dtype": Dtype,
    "device": Device,
    "tensor_parallel": flag(int, "The devices that share the weights. Default: 1.", envvar="BATON_TENSOR_PARALLEL"),
    "guidance_parallel": flag(int, "2 runs a DiT's guidance rows apart. Default: 1.", envvar="BATON_GUIDANCE_PARALLEL"),
    "sequence_parallel": flag(
        int, "The devices that share a DiT's tokens. Default: 1.", envvar="BATON_SEQUENCE_PARALLEL"
    ),
    "quantize": flag(settings.Quantization, "Keep the blocks' weights in 8 or 4 bits.", envvar="BATON_QUANTIZE"),
    "offload": flag(
        settings.Offload, "What waits in the host's memory. Default: the least that fits.", envvar="BATON_OFFLOAD"
    ),
    "device_memory": flag(
        str, "The most to take of each device, such as 16GB. Default: what is free.", envvar="BATON_DEVICE_MEMORY"
    ),
}
_LOCAL_FLAGS = {
    "revision": Revision,
    "pipeline": Pipeline,
    "components": Components,
    **_BUILD_FLAGS,
    "log_level": LogLevel,
}
CONTROLNET_FLAGS = {"controlnets": Controlnets}  # for a local stack whose requests may have `--control`
CLIENT_FLAGS = {"target": Target, **ACCESS_FLAGS, **_LOCAL_FLAGS}
CACHE_FLAGS = {
    "cache": flag(bool, "Reuse the state of earlier prompts. Default: on.", "--cache/--no-cache", envvar="BATON_CACHE"),
    "cache_type": flag(settings.CacheType, "Where to keep that state. Default: ram.", envvar="BATON_CACHE_TYPE"),
    "cache_size": flag(str, "The most of it, in bytes or with a unit. Default: 2GiB.", envvar="BATON_CACHE_SIZE"),
    "cache_dir": flag(str, "The disk cache's folder. Default: ~/.cache/baton/prompts.", envvar="BATON_CACHE_DIR"),
}
ENGINE_FLAGS = {
    **_BUILD_FLAGS,
    "compile": flag(bool, "Run torch.compile on the blocks at start-up. Default: off.", envvar="BATON_COMPILE"),
    "plain_backends": flag(bool, "Try no fast back end. Default: off.", envvar="BATON_PLAIN_BACKENDS"),
    "threads": flag(int, "A worker's threads. Default: a share of the cores.", envvar="BATON_THREADS"),
    "max_batch": flag(int, "A batch's size. Default: 64 requests for ar, or else 8.", envvar="BATON_MAX_BATCH"),
    "max_queue": flag(int, "Requests that may wait beside those. Default: 256.", envvar="BATON_MAX_QUEUE"),
    "kv_size": flag(str, "An AR rank's memory for running requests, such as 4GiB.", envvar="BATON_KV_SIZE"),
    "resume_seconds": flag(float, "How long a resumable request is held. Default: 300.", envvar="BATON_RESUME_SECONDS"),
    "speculate": flag(int, "The most tokens to draft from the context. Default: 0.", envvar="BATON_SPECULATE"),
    "request_memory": flag(str, "A DiT worker's memory for admitted requests.", envvar="BATON_REQUEST_MEMORY"),
    "adapter_memory": flag(str, "A worker's device memory for a folder's adapters.", envvar="BATON_ADAPTER_MEMORY"),
    "vae_tile": flag(int, "Decode larger images in tiles of this side. Default: the model's.", envvar="BATON_VAE_TILE"),
    "stuck_seconds": flag(float, "One layer that takes longer is stuck. Default: 60.", envvar="BATON_STUCK_SECONDS"),
}


def with_flags(*groups: dict[str, Any]) -> Callable[[Command], Command]:
    """Gives a command these flags. They arrive in its `**flags`, as None when they are not given."""

    def decorate(command: Command) -> Command:
        flags = {name: kind for group in groups for name, kind in group.items()}
        *own, _ = inspect.signature(command).parameters.values()
        added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in flags.items()]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ |= flags
        return command

    return decorate


def given_flags(group: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the group's flags that the user gave."""
    values = given(**{name: flags[name] for name in group})
    if "cache_config" in values:
        try:
            values["cache_config"] = TypeAdapter(dict[str, Any]).validate_json(values["cache_config"])
        except ValidationError as error:
            raise invalid("--cache-config", f"must be a JSON object: {describe_errors(error)}") from error
    return values


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def split_pairs(flag: str, form: str, values: list[str] | None) -> Iterator[tuple[str, str]]:
    for value in values or []:
        stage, equals, rest = value.partition("=")
        if not equals:
            raise invalid(flag, f"must be {form}, got {value!r}")
        yield stage, rest


def by_name(flag: str, form: str, values: list[str] | None) -> dict[str, str]:
    """Parses a repeatable flag of the form NAME=VALUE, in which each name may stand once."""
    named: dict[str, str] = {}
    for name, value in split_pairs(flag, form, values):
        if not name:
            raise invalid(flag, f"must be {form}, and has nothing before the =")
        if name in named:
            raise invalid(flag, f"gives {name} twice")
        named[name] = value
    return named


def named_adapters(values: list[str] | None) -> dict[str, str]:
    return by_name("--adapter", "NAME=FOLDER", values)


def named_controlnets(values: list[str] | None) -> dict[str, str]:
    return by_name("--controlnet", "NAME=SOURCE", values)


def named_components(values: list[str] | None) -> dict[str, str]:
    return by_name("--component", "NAME=FILE", values)


def parse_defaults(values: list[str] | None) -> dict[str, Any]:
    """Parses `--default OPTION=VALUE` flags.

    A string option's value stays as it was typed. Any other is JSON, or else one word such as an adapter's name.
    """
    defaults: dict[str, Any] = {}
    for spelling, text in split_pairs("--default", "OPTION=VALUE", values):
        name = spelling.strip().lower().replace("-", "_")
        if name in defaults:
            raise invalid("--default", f"gives {name} twice")
        defaults[name] = text
        if name in OPTIONS and OPTIONS[name].scalar is not str:
            with suppress(ValueError):
                defaults[name] = json.loads(text)
    try:
        return check_defaults(defaults)
    except ValueError as error:
        raise invalid("--default", str(error)) from None


def build_stack(
    model: str | None,
    pipeline: str | None,
    config: Path | None,
    server: dict[str, Any],
    local_stages: dict[str, Any],
    by_stage: dict[str, dict[str, Any]],
    step_cache: dict[str, Any] | None = None,
    adapters: dict[str, str] | None = None,
    defaults: dict[str, Any] | None = None,
    revision: str | None = None,
    controlnets: dict[str, str] | None = None,
    components: dict[str, str] | None = None,
    adapter_dir: str | None = None,
    idle_seconds: float | None = None,
) -> Stack:
    """Returns the stack file's stack, or a stack of one model, with the flags overriding its settings."""
    of_model: dict[str, Any] = {}
    for name, key, value in (
        ("--adapter", "adapters", adapters),
        ("--adapter-dir", "adapter_dir", adapter_dir),
        ("--controlnet", "controlnets", controlnets),
        ("--component", "components", components),
        ("--revision", "revision", revision),
    ):
        if config and value:
            raise invalid(name, f"belongs to one model, so with --config it goes under that model's `{key}`")
        if value not in (None, {}):
            of_model[key] = value
    if config is None:
        alias = _MINIATURE if model is None else _short_name(model)
        entry = ModelSettings(model=model, pipeline=pipeline, **of_model)
        stack = Stack(version=1, models={alias: entry})
    elif model or pipeline:
        raise invalid("--config", "names its own models and pipelines, so it cannot go with MODEL or --pipeline")
    else:
        stack = read_stack(config)
    content = stack.model_dump(exclude_unset=True) | server
    known: dict[str, None] = {}
    roles: set[str] = set()
    applied: set[str] = set()
    applied_defaults: set[str] = set()
    for alias, entry in stack.models.items():
        own_settings = content["models"][alias]
        _, resolved = entry.open()
        own_settings |= given(idle_seconds=idle_seconds)
        if step_cache and resolved.draws:
            if backend_name(step_cache.get("cache_backend", entry.cache_backend)) != backend_name(entry.cache_backend):
                own_settings.pop("cache_config", None)  # it was for the file's backend
            own_settings |= step_cache
            applied.update(step_cache)
        drawing = () if resolved.draws else names_in("image")  # a stack may have text models too
        if fitting := {name: value for name, value in (defaults or {}).items() if name not in drawing}:
            own_settings["defaults"] = entry.defaults | fitting
            applied_defaults.update(fitting)
        stages = own_settings.setdefault("stages", {})
        for stage in resolved.chain:
            known[stage.id] = None
            role = next(role for role, kinds in ROLES.items() if stage.kind in kinds)
            roles.add(role)
            flags, own = by_stage.get(stage.id) or by_stage.get(role, {}), stages.get(stage.id, {})
            if "addresses" in flags:
                stages[stage.id] = flags
            else:
                shared = {k: v for k, v in local_stages.items() if STAGE_KINDS.get(k, stage.kind) == stage.kind}
                stages[stage.id] = own | ({} if own.get("addresses") else shared) | flags
                applied.update(stages[stage.id])
    by_role = [name for name, flags in by_stage.items() if name in ROLES and ("addresses" in flags or name in roles)]
    if unknown := [name for name in by_stage if name not in (*known, *by_role)]:
        raise invalid("stage", f"no pipeline here has a stage {unknown[0]!r}; the stages are {', '.join(known)}")
    if idle := sorted({*local_stages, *(step_cache or ())} - applied):
        raise invalid(
            f"--{idle[0].replace('_', '-')}", "would do nothing, since no stage that takes it is started here"
        )
    if idle := sorted(set(defaults or ()) - applied_defaults):
        raise invalid("--default", f"{idle[0]} would do nothing, since no model here draws")
    return Stack.model_validate(content)


def request_options(flags: dict[str, Any]) -> Options:
    """Turns flags into a request's options.

    Without `--target`, `model` and `adapter` name what the local stack loads, so they are not sent as aliases.
    """
    values = given_flags(REQUEST_FLAGS, flags if flags["target"] else flags | {"model": None})
    adapter, scale = values.pop("adapter", None), values.pop("adapter_scale", None)
    if adapter:
        values["adapters"] = [{"name": adapter if flags["target"] else LOCAL_ADAPTER, "scale": scale}]
    elif scale is not None:
        raise invalid("--adapter-scale", "would do nothing without --adapter")
    if "images" in values:  # read once, since a pipe gives nothing a second time
        values["images"] = [requests.image_file(path) for path in values["images"]]
    if "mask" in values:
        values["mask"] = requests.image_file(values["mask"], "mask")
    if "control" in values:
        paths = by_name("--control", "NAME=FILE", values["control"])
        values["control"] = {name: requests.image_file(path, f"control.{name}") for name, path in paths.items()}
    if "options" in values:
        texts = by_name("--option", "KEY=JSON", values["options"])
        values["options"] = {key: json_or_text(text) for key, text in texts.items()}
    return cast(Options, values)


def check_local_prompt(flags: dict[str, Any], prompt: str | None) -> None:
    """Refuses a missing or empty prompt early, since loading a model is slow."""
    takes_prompt = detect_family(Checkpoint(flags["model"], revision=flags["revision"])).takes_prompt
    if takes_prompt and prompt is None:
        raise invalid("PROMPT", "is missing; give one, or --prompts FILE")
    if takes_prompt and not (prompt and prompt.strip()):
        raise invalid("prompt", "is empty")


def _local_pipeline(flags: dict[str, Any]) -> str | None:
    """Only a stock pipeline takes `--option`, so that flag chooses it where the checkpoint is one of diffusers'."""
    if flags["pipeline"] or not flags.get("options"):
        return cast(str | None, flags["pipeline"])
    return STOCK_PIPELINES[0] if Checkpoint(flags["model"], revision=flags["revision"]).has_parts else None


def served(flags: dict[str, Any]) -> dict[str, Any]:
    """Describes what a local stack serves, for the records.

    A folder's path may be private, so only its name is kept.
    """
    if flags["target"]:
        return {}
    sources: dict[str, Any] = {name: _short_name(source) for name in ("model", "adapter") if (source := flags[name])}
    for key, parse in (("controlnets", named_controlnets), ("components", named_components)):
        if named := parse(flags.get(key)):
            sources[key] = {name: _short_name(source) for name, source in named.items()}
    chosen = given(revision=flags["revision"], pipeline=_local_pipeline(flags), quantize=flags["quantize"])
    return {"model": _MINIATURE} | sources | chosen


def _short_name(source: str) -> str:
    return Path(source).resolve().name if Path(source).exists() else source


def access(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for a `Client` that connects to `--target`."""
    return {"target": flags["target"], "api_key": flags["api_key"], "tls": flags["tls_ca"] or bool(flags["tls"])}


@contextmanager
def gateway_access(context: typer.Context) -> Iterator[dict[str, Any]]:
    """Yields the arguments for a `Client`: for `--target`, or for a local stack that lasts as long as the block."""
    flags = context.params
    for name in _LOCAL_FLAGS | CONTROLNET_FLAGS if flags["target"] else ACCESS_FLAGS:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            problem = "sets up a local stack, so it cannot go with" if flags["target"] else "would do nothing without"
            spelling = next(param.opts[0] for param in context.command.params if param.name == name)
            raise invalid(spelling, f"{problem} --target")
    if flags["target"]:
        yield access(flags)
        return
    server = {"port": 0, "jobs": "none", "log_level": flags["log_level"] or "warning"}
    engine = given_flags(_BUILD_FLAGS, flags)
    adapters = given(**{LOCAL_ADAPTER: flags.get("adapter")})
    stack = build_stack(
        flags["model"],
        _local_pipeline(flags),
        None,
        server,
        engine,
        {},
        adapters=adapters,
        revision=flags["revision"],
        controlnets=named_controlnets(flags.get("controlnets")),
        components=named_components(flags["components"]),
    )
    logs.configure("launcher", stack.log_level)
    with launch(stack) as local:
        yield {"target": local.address}
