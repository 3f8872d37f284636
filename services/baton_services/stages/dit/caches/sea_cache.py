"""SeaCache: it compares steps' latents through a filter that keeps what is signal at this noise level."""

import math
from collections import deque
from functools import reduce

import torch
from torch import Tensor

from baton.config.step_caches import SeaCacheConfig
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache, relative_change

_EPSILON = 1e-16


def _filtered(latents: Tensor, sigma: float, exponent: float) -> Tensor:
    """A Wiener filter for a power-law spectrum, over all the axes but the channels."""
    sigma = min(max(sigma, 1e-6), 1 - 1e-6)
    gains = []
    for side in latents.shape[1:]:
        power = 1 / (torch.fft.fftfreq(side, device=latents.device).abs() ** exponent + _EPSILON)
        gains.append((1 - sigma) * power / ((1 - sigma) ** 2 * power + sigma**2 + _EPSILON))
    gain = reduce(lambda outer, inner: outer[..., None] * inner, gains)
    axes = list(range(1, latents.ndim))
    return torch.fft.ifftn(torch.fft.fftn(latents, dim=axes) * (gain / gain.mean()), dim=axes).real


class Cache(StepCache[SeaCacheConfig]):
    reuses = Reuses.RESIDUAL

    def setup(self) -> None:
        self.residuals_kept = self.remembers = self.config.sea_residual_order + 1
        self._history: deque[tuple[int, Tensor]] = deque(maxlen=self.residuals_kept)
        self._change = 0.0  # since the last computed step

    def skips(self, step: Step) -> bool:
        config = self.config
        signal = _filtered(step.latents, step.sigma, config.sea_power_exp)[None]
        if step.index:
            self._change += relative_change(signal, self._signal, _EPSILON)
        self._signal: Tensor = signal
        if step.index in (0, step.total - 1) or 0 < config.sea_max_consecutive_cached <= self.skipped_in_a_row:
            return False
        return self._change < config.sea_threshold

    def reuse(self, step: Step) -> Tensor:
        """The polynomial through the stored residuals, in Lagrange's form."""
        known = [index for index, _ in self._history]
        first, *others = (
            residual * math.prod((step.index - other) / (index - other) for other in known if other != index)
            for index, residual in self._history
        )
        return sum(others, first)

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        self._history.append((step.index, value))
        self._change = 0.0
