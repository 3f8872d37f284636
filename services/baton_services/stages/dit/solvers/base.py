"""What the denoise loop asks of a solver for flow matching, where the prediction is the velocity: noise - image."""

from collections.abc import Sequence

from torch import Tensor


class Solver:
    """One object serves one image, so it may keep earlier predictions. Tensors have the latents' shape."""

    def __init__(self, sigmas: list[float]) -> None:
        """`sigmas` has the noise level before each pass, and then 0."""
        self.sigmas = sigmas

    @staticmethod
    def visits(steps: int) -> list[int]:
        """For each pass, the step of the schedule at whose noise level it runs."""
        return list(range(steps))

    def step(self, index: int, latents: Tensor, prediction: Tensor, rows: Sequence[Tensor] = ()) -> Tensor:
        """Returns the latents after pass `index`, and changes no argument. `prediction` is the guided mix of `rows`."""
        raise NotImplementedError

    def denoised(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        """Returns the finished latents that pass `index` aims at, for a preview."""
        return latents - self.sigmas[index] * prediction
