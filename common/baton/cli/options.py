"""The flags that several commands share, and how they become a stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from baton import client, logs, settings
from baton.errors import invalid
from baton.launcher import launch
from baton.settings import ModelSettings, Stack, read_stack

_MODEL_HELP = "A folder or a hub name. Default: the bundled miniature."
ModelArgument = Annotated[str | None, Argument(envvar="BATON_MODEL", help=_MODEL_HELP, show_default=False)]
Pipeline = Annotated[str | None, Option(envvar="BATON_PIPELINE", help="Default: the one that config.json implies.")]
Config = Annotated[Path | None, Option(envvar="BATON_CONFIG", help="A stack file (YAML), in place of MODEL.")]
Host = Annotated[str | None, Option(envvar="BATON_HOST", help="The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[int | None, Option(envvar="BATON_PORT", help="The port to listen on; 0 takes a free one.")]
Dtype = Annotated[settings.Dtype | None, Option(envvar="BATON_DTYPE", help="Default: what is fast on the device.")]
Device = Annotated[
    str | None, Option(envvar="BATON_DEVICE", help="cpu, cuda or cuda:N. Default: CUDA if there is one.")
]
LogLevel = Annotated[logs.LogLevel | None, Option(envvar="BATON_LOG_LEVEL", help="The least level to log.")]
Supervised = Annotated[bool, Option("--supervised", hidden=True)]

Target = Annotated[
    str | None, Option(envvar="BATON_TARGET", help="A gateway's HOST:PORT. Default: start a local stack.")
]
Model = Annotated[str | None, Option(help=f"With --target, an alias on that server. Otherwise: {_MODEL_HELP}")]
Mode = Annotated[client.Mode | None, Option(help="What the model writes before it draws.")]
Seed = Annotated[int | None, Option(help="Default: a random one.")]
Steps = Annotated[int | None, Option(help="Denoise steps.")]
Guidance = Annotated[float | None, Option(help="Classifier-free guidance; 1 or less is none.")]
Size = Annotated[str | None, Option(help="WIDTHxHEIGHT, or auto. The model takes its nearest ratio.")]
Temperature = Annotated[float | None, Option(help="For the text; 0 is greedy.")]
MaxTokens = Annotated[int | None, Option(help="The most tokens to sample.")]
System = Annotated[str | None, Option(help="Takes the place of the model's system prompt.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def split_pairs(flag: str, form: str, values: list[str] | None) -> Iterator[tuple[str, str]]:
    for value in values or []:
        stage, equals, rest = value.partition("=")
        if not equals:
            raise invalid(flag, f"must be {form}, got {value!r}")
        yield stage, rest


def build_stack(
    model: str | None,
    pipeline: str | None,
    config: Path | None,
    server: dict[str, Any],
    local_stages: dict[str, Any],
    by_stage: dict[str, dict[str, Any]],
) -> Stack:
    """The stack file, or a stack of one model, with the flags laid over it."""
    if config is None:
        alias = "miniature" if model is None else Path(model).resolve().name if Path(model).is_dir() else model
        stack = Stack(version=1, models={alias: ModelSettings(model=model, pipeline=pipeline)})
    elif model or pipeline:
        raise invalid("--config", "names its own models and pipelines, so it cannot go with MODEL or --pipeline")
    else:
        stack = read_stack(config)
    content = stack.model_dump(exclude_unset=True) | server
    known: dict[str, None] = {}
    for alias, entry in stack.models.items():
        stages = content["models"][alias].setdefault("stages", {})
        for stage in entry.open()[1].chain:
            known[stage.id] = None
            flags, own = by_stage.get(stage.id, {}), stages.get(stage.id, {})
            if "addresses" in flags:
                stages[stage.id] = flags
            else:
                stages[stage.id] = own | ({} if own.get("addresses") else local_stages) | flags
    if unknown := [name for name in by_stage if name not in known]:
        raise invalid("stage", f"no pipeline here has a stage {unknown[0]!r}; the stages are {', '.join(known)}")
    return Stack.model_validate(content)


def request_options(context: typer.Context) -> client.Options:
    """The command's flags that are options of a request."""
    options = {name: context.params[name] for name in client.Options.__annotations__}
    return cast(client.Options, options if context.params["target"] else options | {"model": None})


@contextmanager
def gateway_address(context: typer.Context) -> Iterator[str]:
    """`--target`, or a local stack that lasts as long as the block."""
    flags = context.params
    if flags["target"]:
        for name in ("pipeline", "dtype", "device", "log_level"):
            source = context.get_parameter_source(name)
            if source is not None and source.name == "COMMANDLINE":
                raise invalid(f"--{name.replace('_', '-')}", "sets up a local stack, so it cannot go with --target")
        yield flags["target"]
        return
    server = {"port": 0, "log_level": flags["log_level"] or "warning"}
    stack = build_stack(
        flags["model"], flags["pipeline"], None, server, given(dtype=flags["dtype"], device=flags["device"]), {}
    )
    logs.configure("launcher", stack.log_level)
    with launch(stack) as local:
        yield local.address
