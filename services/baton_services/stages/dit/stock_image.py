"""The `ImageState` of a stock pipeline: one call of it, which waits at its next pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from baton.v1.stage_pb2 import DitWork, SizeChoice
from baton_services.stages.dit.caches import config_of
from baton_services.stages.dit.stock_cache import StockCache
from baton_services.stock.blocks import Plan
from baton_services.stock.networks import NetworkCall
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.previews import Outputs, Preview, kind_of
from baton_services.stock.steps import StepWatcher

# The engine waits this long for a pipeline's own code. Then it goes on with other requests, and looks again each step.
_PATIENCE_S, _GLANCE_S = 0.25, 0.005


class StockImage:
    def __init__(self, start: Callable[[StepWatcher], PipelineCall], work: DitWork, size: SizeChoice) -> None:
        """`start` makes a call for this image."""
        config = config_of(work)
        self.computed: list[float] = []
        self.pixels = size.width * size.height
        self.call = start(StepWatcher())
        self.cache = StockCache(config, self.call, size.height / size.width) if config else None
        self._start, self._steps = start, work.steps
        self._outputs: Outputs | None = {} if work.previews else None

    @property
    def plan(self) -> Plan | None:
        """What the pass that it waits for does with its blocks."""
        return self.cache.plan if self.cache else None

    @property
    def will_skip(self) -> bool:
        return bool(self.cache and self.cache.skips and self.request)

    @property
    def measured(self) -> list[dict[str, list[float]]]:
        return [self.cache.measured] if self.cache else []

    @property
    def request(self) -> NetworkCall | None:
        """The pass that it waits for. None while the pipeline's own code runs."""
        return self.call.request

    @property
    def done(self) -> bool:
        return self.call.done

    @property
    def total(self) -> int:
        return min(self.call.steps.total, self._steps) or self._steps  # PNDM has a timestep more than its steps

    @property
    def latents(self) -> Tensor:
        return self.call.steps.latents

    @property
    def notices(self) -> list[str]:
        return self.call.notices

    @property
    def denoised(self) -> Preview:
        return Preview(self._start, self.call.steps.guess(), dict(self._outputs or {}))

    @property
    def result(self) -> PIL.Image.Image:
        return self.call.result

    def begin(self) -> None:
        self._run_on(_PATIENCE_S)

    def advance(self, prediction: Any) -> None:
        """`prediction` is the pass's output, or what the pass raised. It is None if the image had no pass."""
        if isinstance(prediction, Exception):
            raise prediction
        if (request := self.request) is None:
            return self._run_on(_GLANCE_S)
        if self._outputs is not None:
            self._outputs[kind_of(request)] = prediction
        if self.cache:
            self.cache.note(prediction)
        self.call.resume(prediction)
        self._run_on(_PATIENCE_S)

    def _run_on(self, patience: float) -> None:
        """Runs the pipeline up to its next pass. Its encoding and decoding happen on the way."""
        self.call.run_until(lambda request: request.is_pass, patience)
        if self.call.is_busy:
            return
        steps = self.call.steps
        # Only the pipeline's return ends the last step.
        ended = self.total if self.done else min(steps.taken * self.total // max(1, steps.planned), self.total - 1)
        self.computed += [1.0] * (ended - len(self.computed))
        if self.cache:
            self.cache.reach(self.request)
            if self.done and len(self.cache.shares) >= self.total:
                self.computed = [float(part.mean()) for part in np.array_split(self.cache.shares, self.total)]

    def skip_step(self) -> bool:
        return False

    def close(self) -> None:
        self.call.close()
