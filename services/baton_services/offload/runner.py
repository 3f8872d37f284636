"""The runner for a hand-written family whose weights are offloaded."""

from collections.abc import Sequence
from typing import Any

from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.denoise_state import DenoiseState, Prediction


class OffloadedRunner(BlockRunner):
    """A step is one turn, and so is a picture with all its tiles. Between turns no activations are on the device."""

    def __init__(self, model: Any, vae_tile: int | None) -> None:
        super().__init__(model, vae_tile)
        self._autoencoder, self._transformer = model.visitors["decode"], model.visitors["denoise"]

    def predict(self, states: Sequence[DenoiseState]) -> list[list[Prediction]]:
        with self._transformer:
            return super().predict(states)
