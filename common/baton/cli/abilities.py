"""What a model can do, as `baton status` and `baton serve --dry-run` print it."""

import pkgutil
from collections.abc import Mapping, Sequence

from baton.client.events import Model
from baton.config.families import detect_family
from baton.config.pipeline_tasks import controlnets_of, described_options
from baton.config.settings import ModelSettings
from baton.errors import BatonError
from baton.v1.stage_pb2 import DitInfo


def of_served(model: Model) -> str:
    lists = {"tasks": model.tasks, "controlnets": model.controlnets, "features": model.features}
    lists |= {"solvers": model.solvers, "calibrated": model.calibrated}
    return _described(model.alias, lists, model.options)


def of_planned(alias: str, settings: ModelSettings, dit: DitInfo) -> str:
    """`dit` is what its DiT workers are expected to report."""
    checkpoint, pipeline = settings.open()
    pipeline, family = pipeline.split()[1], detect_family(checkpoint)
    try:
        tasks = pkgutil.resolve_name(family.prompter)(checkpoint, pipeline).tasks_with(dit)
    except BatonError as error:  # a plan needs only the configurations
        tasks = [f"not known ({error})"]
    stages = ["stages"] if len(pipeline.stages) > 1 and pipeline.draws and family.name != "stock" else []
    lists = {"tasks": tasks, "controlnets": controlnets_of(dit.tasks), "features": [*stages, *dit.features]}
    lists["solvers"] = dit.solvers
    text = _described(alias, lists, described_options(dit.tasks))
    if family.name == "stock":
        text += "\n  Start-up tries these on the weights, and leaves out any that fails; `baton status` shows the rest."
    return text


def _described(alias: str, lists: Mapping[str, Sequence[str]], options: Mapping[str, str]) -> str:
    lines = [f"  {title}: {', '.join(names)}" for title, names in lists.items() if names]
    if options:
        lines += ["  options:", *(f"    {name}: {described}" for name, described in sorted(options.items()))]
    return "\n".join([alias, *lines])
