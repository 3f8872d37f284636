"""Sums up the tasks that a stock pipeline's worker reports, for `ListModels` and `--dry-run`."""

from collections.abc import Sequence

from baton.v1.stage_pb2 import PipelineOption, PipelineTask

VIDEO_TASKS = {"image": "video", "edit": "animate"}  # by the task of a picture that takes the same inputs


def public_name(task: PipelineTask) -> str:
    return VIDEO_TASKS[task.name] if task.frame_multiple else task.name


def makes_videos(tasks: Sequence[str]) -> bool:
    return any(name in tasks for name in VIDEO_TASKS.values())


def task_names(tasks: Sequence[PipelineTask]) -> list[str]:
    names = list(dict.fromkeys("control" if task.controlnet else public_name(task) for task in tasks))
    if tasks and not any("prompt" in task.fields for task in tasks):
        names.append("unconditional")
    return names


def controlnets_of(tasks: Sequence[PipelineTask]) -> list[str]:
    return sorted({task.controlnet for task in tasks} - {""})


def type_of(option: PipelineOption) -> str:
    one, many = " or ".join(option.types), " or ".join(f"{kind}s" for kind in option.types)
    return ", or ".join([one] * option.single + [f"a list of {many}"] * option.list)


def described_options(tasks: Sequence[PipelineTask]) -> dict[str, str]:
    """Each option's type and default, in the first task that has it."""
    described: dict[str, str] = {}
    for task in tasks:
        for name, option in sorted(task.options.items()):
            default = f"default {option.default:.60}" if option.default else "required"
            described.setdefault(name, f"{type_of(option)}; {default}")
    return described
