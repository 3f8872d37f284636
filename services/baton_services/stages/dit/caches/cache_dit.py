"""DBCache: the first blocks always run, and how much their residual has changed decides about the middle ones."""

import math

from torch import Tensor

from baton.config.step_caches import CacheDitConfig
from baton.errors import invalid
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache, relative_change
from baton_services.stages.dit.caches.step_masks import step_mask

_FIRST_DIFFERENCE = 3  # TaylorSeer forms none before this step


class Cache(StepCache[CacheDitConfig]):
    reuses = Reuses.RESIDUAL

    def setup(self) -> None:
        config = self.config
        self.head, self.tail = config.Fn_compute_blocks, config.Bn_compute_blocks
        if self.head + self.tail >= self.model.depth:
            problem = (
                f"Fn_compute_blocks and Bn_compute_blocks must leave some of the model's {self.model.depth} blocks"
            )
            raise invalid("cache_config", problem)
        self._order = config.taylorseer_order if config.enable_taylorseer else 0
        self.residuals_kept = 2 + self._order
        self.remembers = 1 + self._order
        self.row_by_row = config.independent_branches
        self._restart(0)

    def _restart(self, index: int) -> None:
        self._origin = self._computed_at = index
        self._computed = 0
        self._terms: list[Tensor] = []  # the last residual, then its derivatives

    def skips(self, step: Step) -> bool | None:
        config = self.config
        due = config.force_refresh_step_policy == "repeat" or not self._origin
        if due and step.index - self._origin == config.force_refresh_step_hint:
            self._restart(step.index)
        index = step.index - self._origin
        mask = step_mask(config.scm_steps_mask_policy, step.total)
        warm_up = min(config.max_warmup_steps, mask.index(False)) if mask else config.max_warmup_steps
        if not self._terms or index < warm_up or (mask and mask[index]):
            return False
        if mask and config.scm_steps_policy == "static":
            return True
        if 0 <= config.max_cached_steps <= index - self._computed:
            return False
        if 0 <= config.max_continuous_cached_steps <= self.skipped_in_a_row:
            return False
        return True if config.residual_diff_threshold >= 1 else None

    def is_close(self, probe: Tensor) -> bool:
        return relative_change(probe, self._probe, 0) < self.config.residual_diff_threshold

    def reuse(self, step: Step) -> Tensor:
        since = step.index - self._computed_at
        residual, *derivatives = self._terms
        return sum((term * (since**k / math.factorial(k)) for k, term in enumerate(derivatives, 1)), residual)

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        assert probe is not None
        terms = [value]
        if step.index - self._origin >= _FIRST_DIFFERENCE:
            for old in self._terms[: self._order]:
                terms.append((terms[-1] - old) / (step.index - self._computed_at))
        self._terms, self._probe, self._computed_at = terms, probe, step.index
        self._computed += 1
