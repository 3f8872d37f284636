"""Euler's method for flow matching, where the prediction is the velocity: noise - image."""

from torch import Tensor


class Euler:
    def __init__(self, sigmas: list[float]) -> None:
        self._sigmas = sigmas

    def step(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        return latents + (self._sigmas[index + 1] - self._sigmas[index]) * prediction

    def denoised(self, index: int, latents: Tensor, prediction: Tensor) -> Tensor:
        return latents - self._sigmas[index] * prediction
