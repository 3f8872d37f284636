"""Reuses the latest prediction for a few steps while the last two guided ones point the same way."""

import torch.nn.functional as F
from torch import Tensor

from baton.config.step_caches import StepCacheConfig
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache


class Cache(StepCache[StepCacheConfig]):
    reuses = Reuses.PREDICTION

    def setup(self) -> None:
        self._computed = 0
        self._may_skip = 0  # in a row, after the last computed step

    def skips(self, step: Step) -> bool:
        return self.skipped_in_a_row < self._may_skip

    def reuse(self, step: Step) -> Tensor:
        return self._prediction

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        config = self.config
        self._computed += 1
        if config.step_cache_dit_enabled and self._computed >= config.step_cache_dit_min_history:
            new, old = (self.model.guide(list(rows), step.guidance).flatten() for rows in (value, self._prediction))
            cosine = float(F.cosine_similarity(new, old, dim=0))
            pairs = zip(config.velocity_sim_thresholds, config.velocity_skip_countdowns, strict=True)
            self._may_skip = next((count for least, count in pairs if cosine > least), 0)
        self._prediction: Tensor = value
