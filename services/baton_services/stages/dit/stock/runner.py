"""The `Runner` for a stock pipeline."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from baton.errors import invalid, summary
from baton.v1.stage_pb2 import DitInfo, DitWork, SizeChoice
from baton_services.backends.lora import Scales
from baton_services.backends.threads import run_rows_in_parallel
from baton_services.models.interfaces import StockModel, Tensors
from baton_services.stages.dit.pictures import to_picture
from baton_services.stages.dit.runner import seeds_of
from baton_services.stages.dit.stock.merging import DenoiserCall, run_alone, run_merged
from baton_services.stages.dit.stock.pipeline_call import PipelineCall
from baton_services.stages.dit.stock.trial import try_pipeline

_SAMPLE_COPIES = 12  # the sample, the prediction, a multistep scheduler's history, and previews on their way
_CALL_BYTES = 256 << 10  # a paused thread's stack, and its copy of the scheduler


class StockRunner:
    def __init__(self, model: StockModel) -> None:
        """Refuses a pipeline that it cannot run."""
        self.model = model
        self._found = try_pipeline(model)

    def describe(self) -> DitInfo:
        size = SizeChoice(width=self._found.size[0], height=self._found.size[1])
        return DitInfo(size=size, default_steps=self._found.default_steps, previews=self._found.previews)

    def check(self, work: DitWork) -> None:
        if [(size.width, size.height) for size in work.sizes] != [self._found.size]:
            raise invalid("sizes", "this pipeline draws only {}x{}".format(*self._found.size))
        if work.cache_backend or work.additional_information or work.emit_latents:
            raise invalid("work", "a stock pipeline has no step caches, and keeps its latents to itself")
        if work.previews and not self._found.previews:
            raise invalid("previews", "this pipeline has none")

    def image_bytes(self, work: DitWork, size: SizeChoice, rows: int) -> int:
        return _CALL_BYTES + _SAMPLE_COPIES * self._found.sample_bytes

    def batch_key(self, size: SizeChoice) -> Hashable:
        return size.width, size.height

    def start(self, work: DitWork, size: SizeChoice, rows: Sequence[Tensors], scales: Scales) -> list[PipelineCall]:
        calls = []
        with ExitStack() as on_failure:
            for seed in seeds_of(work):
                try:
                    calls.append(PipelineCall(self.model, work.steps, seed))
                except ValueError as error:  # how diffusers refuses an argument, and any seed is valid
                    raise invalid("steps", f"the pipeline refuses {work.steps} ({summary(error)[:300]})") from error
                on_failure.callback(calls[-1].close)
            on_failure.pop_all()
        return calls

    def predict(self, states: Sequence[PipelineCall]) -> list[Any]:
        """Runs one pass for each group of calls that can be merged."""
        groups: dict[Hashable, list[PipelineCall]] = defaultdict(list)
        for state in states:
            groups[state.denoiser_call.key if self._found.merges else state].append(state)
        outputs: dict[PipelineCall, Any] = {}
        for group in groups.values():
            outputs.update(zip(group, self._run([state.denoiser_call for state in group]), strict=True))
        return [outputs[state] for state in states]

    def _run(self, calls: list[DenoiserCall]) -> list[Any]:
        """On a CPU, the threads take equal shares of the calls if they can, which beats sharing each operation."""
        outputs: dict[int, Any] = {}

        def run_share(indexes: list[int]) -> None:
            share = [calls[index] for index in indexes]
            own = run_merged(self.model, share) if len(share) > 1 else [run_alone(self.model, share[0])]
            outputs.update(zip(indexes, own, strict=True))

        indexes = list(range(len(calls)))
        if len(calls) % torch.get_num_threads():
            run_share(indexes)
        else:
            run_rows_in_parallel(run_share, indexes, self.model.device)
        return [outputs[index] for index in indexes]

    def decode(self, result: PIL.Image.Image | Tensor) -> PIL.Image.Image:
        """Converts a preview, which is the scheduler's guess as a tensor. A final result is a picture already."""
        return to_picture(result[0]) if isinstance(result, Tensor) else result
