"""TeaCache: a fitted polynomial turns the change of the timestep embedding into the change that it expects."""

from functools import reduce

from torch import Tensor

from baton.step_caches import TeaCacheConfig
from baton_services.dit.caches.base import Reuses, Step, StepCache, relative_change

_EPSILON = 1e-8
_THRESHOLD = 0.2


class Cache(StepCache[TeaCacheConfig]):
    reuses = Reuses.PREDICTION

    def setup(self) -> None:
        self._expected = 0.0  # since the last computed step
        if self.config.tea_calibrate:
            self.measured = {"inputs": [], "outputs": []}

    def skips(self, step: Step) -> bool:
        signal = self.model.timestep_embedding(step.latents.new_tensor([step.sigma]))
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
        return self._prediction

    def store(self, step: Step, value: Tensor, probe: Tensor | None) -> None:
        if self.measured and step.index:
            rows = zip(value, self._prediction, strict=True)
            changes = [relative_change(new[None], old[None], _EPSILON) for new, old in rows]
            self.measured["outputs"].append(sum(changes) / len(changes))
        self._prediction: Tensor = value
        self._expected = 0.0
