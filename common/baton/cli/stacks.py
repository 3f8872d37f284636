"""How flags become a stack, and the local stack of a command with no `--target`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from baton.cli.options import (
    BUILD_FLAGS,
    LOCAL_ADAPTER,
    given,
    given_flags,
    named_components,
    named_controlnets,
    split_pairs,
)
from baton.config.checkpoint import Checkpoint
from baton.config.defaults import check_defaults
from baton.config.families import detect_family
from baton.config.options import OPTIONS, names_in
from baton.config.settings import STAGE_KINDS, ModelSettings, Stack, read_stack
from baton.config.step_caches import backend_name
from baton.config.topology import ROLES, STOCK_PIPELINES
from baton.errors import invalid
from baton.launch.launcher import launch
from baton.telemetry import logs

_MINIATURE = "miniature"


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


@contextmanager
def local_stack(flags: dict[str, Any]) -> Iterator[str]:
    """Yields its address."""
    server = {"port": 0, "jobs": "none", "log_level": flags["log_level"] or "warning"}
    engine = given_flags(BUILD_FLAGS, flags)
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
        yield local.address
