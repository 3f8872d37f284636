"""The docs' table of stock pipelines. `python -m tests.support.zoo.table` writes it, and tests check each row."""

import re
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from baton.config.pipeline_tasks import task_names
from baton.config.step_caches import CONFIGS
from baton_services.models.stock import expected_model
from baton_services.stages.dit.stock_runner import StockRunner
from baton_services.weights.build import BuildConfig
from tests.support.in_process import InProcess

from .checkpoints import ZOO, controlnet_folder, save

PAGE = Path(__file__).parents[3] / "docs" / "stock-pipelines.md"
HEAD = "| Family | Tasks | Features | Classes that equal diffusers |\n|---|---|---|---|\n"


@contextmanager
def served(name, folder):
    """Saves the entry's checkpoint, and gives a stack for it with its ControlNet as "edges"."""
    entry = ZOO[name]
    with ExitStack() as patches:
        for target, value in entry.patches.items():
            patches.enter_context(patch(target, value))
        save(name, folder)
        controlnets = {"edges": str(controlnet_folder(folder))} if entry.controlnet else {}
        yield InProcess(folder, "stock", controlnets=controlnets)


def expected_info(stack):
    """What `--dry-run` says."""
    assert stack.dit  # the rehearsal, with its ControlNet, is shared
    build = BuildConfig("dit", False, torch.device("cpu"), torch.float32)
    return StockRunner(expected_model(stack.checkpoint, build)).describe()


def row(name, stack):
    info = stack.runner.describe()
    classes = dict.fromkeys(f"`{case.pipeline.removesuffix('Pipeline')}`" for case in ZOO[name].cases)
    features = [feature for feature in info.features if "cache" not in feature]
    caches = [feature for feature in info.features if "cache" in feature]
    features += ["all caches"] if len(caches) == len(CONFIGS) else [f"`{cache}`" for cache in caches]
    return (
        f"| {ZOO[name].family} | {', '.join(task_names(info.tasks))} | {', '.join(features)} | {', '.join(classes)} |\n"
    )


def main():
    rows = []
    for name in ZOO:
        with tempfile.TemporaryDirectory() as root, served(name, Path(root) / name) as stack:
            rows.append(row(name, stack))
    table = HEAD + "".join(sorted(rows))
    PAGE.write_text(re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
