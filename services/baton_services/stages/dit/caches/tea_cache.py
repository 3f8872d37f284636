"""TeaCache: a fitted polynomial maps the change in the model's `cache_signal` to the expected change in its output.

If the signal is the first block's input, a skip reuses the blocks' residual. If it is only the timestep's embedding,
it reuses the prediction.
"""

from functools import reduce

from torch import Tensor

from baton.config.step_caches import TeaCacheConfig
from baton_services.stages.dit.caches.base import Reuses, Step, StepCache, relative_change

_EPSILON = 1e-8
_THRESHOLD = 0.2


class Cache(StepCache[TeaCacheConfig]):
    needs_signal = True

    def setup(self) -> None:
        self.reuses = Reuses.RESIDUAL if self.model.signal_uses_latents else Reuses.PREDICTION
        self.residuals_kept = 2 if self.model.signal_uses_latents else 0  # the signal is as large as a residual
        self._expected = 0.0  # since the last computed step
        if self.config.tea_calibrate:
            self.measured = {"inputs": [], "outputs": []}

    def skips(self, step: Step) -> bool:
        signal = self.model.signal(step)
        change = relative_change(signal, self._signal, _EPSILON) if step.index else None
        self._signal: Tensor = signal
        if change is None:
            return False
        if self.measured:
            self.measured["inputs"].append(change)
            return False
        self._expected += abs(reduce(lambda total, term: total * change + term, self.config.coefficients or ()))
        return self._expected < (self.config.rel_l1_thresh or _THRESHOLD)

    def reuse(self, step: Step) -> Tensor:
        return self._value

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        if self.measured and step.index:
            pair = (
                self.model.image_part(own) if self.model.signal_uses_latents else own for own in (value, self._value)
            )
            rows = zip(*pair, strict=True)
            changes = [relative_change(new[None], old[None], _EPSILON) for new, old in rows]
            self.measured["outputs"].append(sum(changes) / len(changes))
        self._value: Tensor = value
        self._expected = 0.0
