"""One request in the DiT worker: a prefix, and the latents that are denoised against it."""

import math
import sys
import time
from typing import Any

import grpc
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.errors import BatonError, check_range, invalid
from baton.v1.gateway_pb2 import Progress
from baton.v1.stage_pb2 import DitWork
from baton_services.dit import flow
from baton_services.dit.handoff import Handoff
from baton_services.dit.own_prefix import OwnPrefix
from baton_services.engine import Job
from baton_services.models.interfaces import DitModel

PROGRESS_INTERVAL_S = 0.05  # an event wakes three processes, which would slow a small model's steps

Pixels = NDArray[np.uint8]  # [height, width, 3]


def check_work(work: DitWork, model: DitModel) -> None:
    check_range("steps", work.steps, 1, 10_000)
    check_range("guidance", work.guidance, 0, sys.float_info.max)
    check_range("flow_shift", work.flow_shift, 1e-3, 1e3)
    if not work.sizes:
        raise invalid("sizes", "is empty")
    for size in work.sizes:
        _, h, w = model.latent_shape(size.width, size.height)
        if min(h, w) < 1 or h * w > model.context_length:
            raise invalid("sizes", f"the model cannot draw {size.width}x{size.height}")


class DitJob(Job[Progress | Pixels]):
    """It gets its prefix from `source`, denoises, and then decodes."""

    def __init__(self, work: DitWork, source: Handoff | OwnPrefix, model: DitModel, priority: int = 0) -> None:
        super().__init__(priority)
        last_token = source.last_token if isinstance(source, Handoff) else None
        sizes = [size for size in work.sizes if len(work.sizes) == 1 or size.token_id == last_token]
        if not sizes:
            raise invalid("sizes", f"none stands for the upstream's last token, {last_token}")
        self._shape = model.latent_shape(sizes[0].width, sizes[0].height)
        self._work = work
        self._sigmas = flow.schedule(work.steps, work.flow_shift)
        self._reported_at = -math.inf
        self.grid = self._shape[1:]
        self.source: Handoff | OwnPrefix | None = source
        self.condition: Any = None
        self.rows = 0
        self.latents = torch.empty(0)  # [channels, h, w], float32
        self.served_at = 0.0  # the start of its last turn
        self.denoising_from = 0.0  # the start of its first denoise step

    @property
    def denoising(self) -> bool:
        return self.source is None and self.steps_run < self._work.steps

    @property
    def step_inputs(self) -> tuple[float, float, float]:
        return self._sigmas[self.steps_run], self._sigmas[self.steps_run + 1], self._work.guidance

    def begin(self, prefix: Tensor, model: DitModel) -> None:
        self.condition, self.rows, self.source = model.condition(prefix, self.grid), prefix.shape[2], None
        self.latents = flow.noise(self._shape, self._work.seed).to(prefix.device)

    def advance(self, velocities: Tensor) -> None:
        """One Euler step. velocities: [rows, channels, h, w]."""
        sigma, next_sigma, guidance = self.step_inputs
        self.latents += (next_sigma - sigma) * flow.guide(velocities, guidance)
        self.steps_run += 1
        now = time.perf_counter()
        if now - self._reported_at >= PROGRESS_INTERVAL_S or not self.denoising:
            self._reported_at = now
            self.outbox.append(Progress(step=self.steps_run, total=self._work.steps))

    def decode(self, model: DitModel) -> None:
        pixels = model.decode(self.latents[None])[0]
        if not pixels.isfinite().all():
            self.finish(BatonError(grpc.StatusCode.INTERNAL, "the image's values are not finite"))
            return
        levels = (pixels / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
        self.outbox.append(levels.permute(1, 2, 0).cpu().numpy())
        self.finish()

    def release(self) -> None:
        del self.source, self.condition, self.latents
