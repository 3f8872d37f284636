"""The flags that several commands share, and how they become a request or a connection."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer
from typer import Argument, Option

from baton.client import requests
from baton.config import choices
from baton.config.choices import BACKENDS_HELP
from baton.config.options import OPTIONS, Options, json_or_text
from baton.config.options import Option as RequestOption
from baton.errors import describe_errors, invalid
from baton.telemetry import logs

Command = TypeVar("Command", bound=Callable[..., None])

LOCAL_ADAPTER = "adapter"
_MODEL_HELP = "A folder or a hub name. Default: the bundled miniature."
ModelArgument = Annotated[str | None, Argument(envvar="BATON_MODEL", help=_MODEL_HELP, show_default=False)]
Revision = Annotated[
    str | None, Option(envvar="BATON_REVISION", help="A hub model's branch, tag or commit. Default: main.")
]
Pipeline = Annotated[str | None, Option(envvar="BATON_PIPELINE", help="Default: the model's own.")]
Config = Annotated[Path | None, Option(envvar="BATON_CONFIG", help="A stack file (YAML), in place of MODEL.")]
Dtype = Annotated[choices.Dtype | None, Option(envvar="BATON_DTYPE", help="Default: what is fast on the device.")]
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
BUILD_FLAGS = {
    "dtype": Dtype,
    "device": Device,
    "tensor_parallel": flag(int, "The devices that share the weights. Default: 1.", envvar="BATON_TENSOR_PARALLEL"),
    "guidance_parallel": flag(int, "2 runs a DiT's guidance rows apart. Default: 1.", envvar="BATON_GUIDANCE_PARALLEL"),
    "sequence_parallel": flag(
        int, "The devices that share a DiT's tokens. Default: 1.", envvar="BATON_SEQUENCE_PARALLEL"
    ),
    "quantize": flag(choices.Quantization, "Keep the blocks' weights in 8 or 4 bits.", envvar="BATON_QUANTIZE"),
    "offload": flag(
        choices.Offload, "What waits in the host's memory. Default: the least that fits.", envvar="BATON_OFFLOAD"
    ),
    "device_memory": flag(
        str, "The most to take of each device, such as 16GB. Default: what is free.", envvar="BATON_DEVICE_MEMORY"
    ),
}
_LOCAL_FLAGS = {
    "revision": Revision,
    "pipeline": Pipeline,
    "components": Components,
    **BUILD_FLAGS,
    "log_level": LogLevel,
}
CONTROLNET_FLAGS = {"controlnets": Controlnets}  # for a local stack whose requests may have `--control`
CLIENT_FLAGS = {"target": Target, **ACCESS_FLAGS, **_LOCAL_FLAGS}
CACHE_FLAGS = {
    "cache": flag(bool, "Reuse the state of earlier prompts. Default: on.", "--cache/--no-cache", envvar="BATON_CACHE"),
    "cache_type": flag(choices.CacheType, "Where to keep that state. Default: ram.", envvar="BATON_CACHE_TYPE"),
    "cache_size": flag(str, "The most of it, in bytes or with a unit. Default: 2GiB.", envvar="BATON_CACHE_SIZE"),
    "cache_dir": flag(str, "The disk cache's folder. Default: ~/.cache/baton/prompts.", envvar="BATON_CACHE_DIR"),
}
ENGINE_FLAGS = {
    **BUILD_FLAGS,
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
        from pydantic import TypeAdapter, ValidationError  # slow to import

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
    from baton.cli.stacks import local_stack  # slow to import

    with local_stack(flags) as address:
        yield {"target": address}
