"""MagCache: a table of how the residual's length changes from step to step says how far a reused one has drifted."""

from torch import Tensor

from baton.config.step_caches import MagCacheConfig
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache


class Cache(StepCache[MagCacheConfig]):
    reuses = Reuses.RESIDUAL
    residuals_kept = 1

    def setup(self) -> None:
        self._growth, self._error = 1.0, 0.0  # since the last computed step
        if self.config.mag_calibrate:
            self.measured = {"mag_ratios": [1.0]}

    def skips(self, step: Step) -> bool:
        config, table = self.config, self.config.mag_ratios or []
        if self.measured or step.index < max(1, int(config.mag_retention_ratio * step.total + 0.5)):
            return False
        index, total = step.left_out + step.index, step.left_out + step.total  # the table spans a whole schedule
        self._growth *= table[round(index * (len(table) - 1) / (total - 1))]
        self._error += abs(1 - self._growth)
        return self._error <= config.mag_threshold and self.skipped_in_a_row < config.mag_max_skip_steps

    def reuse(self, step: Step) -> Tensor:
        return self._residual

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        if self.measured and step.index:
            new, old = (self.model.image_part(residual).norm(dim=-1) for residual in (value, self._residual))
            self.measured["mag_ratios"].append(float((new / (old + 1e-8)).mean()))
        self._residual: Tensor = value
        self._growth, self._error = 1.0, 0.0
