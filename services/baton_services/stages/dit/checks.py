"""What a DiT worker works out before it takes a request: whether it can do the work, and the memory that it needs."""

import sys
from collections.abc import Sequence

from baton.config.limits import parse_format
from baton.config.options import range_of
from baton.errors import check_range, invalid
from baton.v1.stage_pb2 import DitWork, RunRequest, SizeChoice
from baton_services.stages.dit.journal import journal_bytes
from baton_services.stages.dit.references import check_references, reference_bytes
from baton_services.stages.dit.runner import Runner, pixels_of
from baton_services.stages.dit.trajectory import check_trajectory, trajectory_bytes

_FILE_BYTES_PER_PIXEL = 3
_ID_BYTES = 8


def check_work(work: DitWork, runner: Runner) -> None:
    check_range("steps", work.steps, 1, 10_000)
    check_range("guidance", work.guidance, 0, sys.float_info.max)
    if work.HasField("flow_shift"):
        check_range("flow_shift", work.flow_shift, 1e-3, 1e3)
    for name in ("n", "quality", "previews"):
        check_range(name, getattr(work, name), *range_of(name))
    parse_format(work.format)
    if not work.sizes:
        raise invalid("sizes", "is empty")
    check_references(work, runner.model)
    check_trajectory(work)
    runner.check(work)


def longest_prefixes(plan: RunRequest, runner: Runner) -> list[int]:
    """The most tokens that each guidance row can have, once the upstream has written."""
    own = [len(ids) for ids in (plan.dit.prompt.ids, plan.dit.prompt.unconditional_ids) if ids]
    return [min(tokens, runner.model.context_length) for tokens in own or plan.upstream.max_tokens]


def memory_needed(work: DitWork, prefixes: Sequence[int], sizes: Sequence[SizeChoice], runner: Runner) -> int:
    """The bytes that a request holds between steps, with rows of these lengths, at the largest of these sizes."""
    model, rows = runner.model, max(len(prefixes), len(work.values))
    inputs = reference_bytes(work, model)
    for spec in model.reads.values():
        item_bytes = _ID_BYTES if spec.upper_bound else model.dtype.itemsize
        inputs += item_bytes * sum(spec.numel(tokens) for tokens in prefixes)
    image = max(runner.image_bytes(work, size, rows) + _FILE_BYTES_PER_PIXEL * pixels_of(size) for size in sizes)
    kept = len(work.overlay.pixels.data)  # the result has the overlay's size
    return inputs + work.n * (image + kept) + trajectory_bytes(work) + 2 * journal_bytes(work)
