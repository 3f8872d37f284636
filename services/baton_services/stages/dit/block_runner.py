"""The runner for a hand-written family, whose blocks Baton calls one by one, so that step caches can skip some."""

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict

import PIL.Image
import torch
from torch import Tensor

from baton.config.choices import FITTED, OWN
from baton.config.information import initial_latents, shape_of_one, sigmas_of
from baton.config.step_caches import CONFIGS
from baton.errors import invalid
from baton.v1.stage_pb2 import DitInfo, DitWork, LatentGeometry, SizeChoice
from baton_services.backends.lora import Scales
from baton_services.models.interfaces import DitModel, Grid, Tensors
from baton_services.stages.dit.caches import config_of, new_cache
from baton_services.stages.dit.denoise import predict
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, FamilyView, Prediction
from baton_services.stages.dit.journal import UNSENT_PASSES
from baton_services.stages.dit.pictures import to_picture
from baton_services.stages.dit.redrawing import Source, Sources, check_redrawing
from baton_services.stages.dit.references import ReferenceEncoder
from baton_services.stages.dit.runner import seeds_of
from baton_services.stages.dit.solvers import SOLVERS, SolverChoice
from baton_services.stages.dit.tiles import decode_within_memory, encode_within_memory
from baton_services.stages.dit.trajectory import Trajectory

_LATENT_COPIES = 8  # the latents and velocities, a cache's signal and predictions, and previews on their way
_SOURCE_COPIES = 3  # a picture to redraw has its latents, its noise and its mask
# The image tokens of one pass on a GPU: two guided pictures of 1024 x 1024. More would add memory, and no speed.
GPU_PASS_TOKENS = 16_384
FEATURES = ("batching", "previews", *CONFIGS)


class BlockRunner:
    def __init__(self, model: DitModel, vae_tile: int | None) -> None:
        self.model = model
        # A model that is told each step's end predicts the whole step, so only Euler's update is right for it.
        names = ["euler"] if getattr(model, "predicts_whole_steps", False) else SOLVERS
        self._solvers = [OWN, *names, FITTED]
        self._references = ReferenceEncoder(model)
        self._tile = (vae_tile or model.tile) // model.geometry.scale  # in latents
        self._sources = Sources(model, self._encode)
        # A GPU's memory plan has room for a decode beside the passes. The encoder needs less, and takes turns in it.
        self._autoencoder = nullcontext() if model.device.type == "cpu" else threading.Lock()

    def describe(self) -> DitInfo:
        return DitInfo(geometry=LatentGeometry(**asdict(self.model.geometry)), features=FEATURES, solvers=self._solvers)

    def check(self, work: DitWork) -> None:
        new_cache(config_of(work), FamilyView(self.model))
        SolverChoice.of(work).check(work, self._solvers, redraws=work.HasField("redrawing"))
        sigmas, latents = sigmas_of(work.additional_information), initial_latents(work.additional_information)
        if sigmas and len(sigmas) != work.steps + 1:
            raise invalid("steps", f"is {work.steps}, and the sigmas make {len(sigmas) - 1}")
        for size in work.sizes:
            shape = self._shape(size)
            if min(shape) < 1 or self.model.image_tokens(shape[1:]) > self.model.max_image_tokens:
                raise invalid("sizes", f"the model cannot draw {size.width}x{size.height}")
            if latents is not None and shape_of_one(latents.shape, len(shape), work.n) != shape:
                problem = f"the shape {list(latents.shape)} does not fit n and the size"
                raise invalid("additional_information.latents", problem)
        if work.HasField("redrawing"):
            check_redrawing(work, self.model)

    def image_bytes(self, work: DitWork, size: SizeChoice, rows: int) -> int:
        shape = self._shape(size)
        residuals = rows * new_cache(config_of(work), FamilyView(self.model)).residuals_kept
        tokens = self.model.max_leading + self.model.image_tokens(shape[1:])
        copies, picture_bytes = _LATENT_COPIES + SolverChoice.of(work).latent_copies, 0
        if work.sends_journal:
            copies += rows * UNSENT_PASSES
        if work.HasField("redrawing"):
            copies += _SOURCE_COPIES
            picture_bytes = 4 * size.width * size.height // work.n  # the images share its colours and its mask
        return 4 * (copies * math.prod(shape) + residuals * tokens * self.model.width) + picture_bytes

    def batch_key(self, size: SizeChoice) -> Grid:
        return self._shape(size)[1:]

    def start(self, work: DitWork, size: SizeChoice, rows: Sequence[Tensors], scales: Scales) -> list[DenoiseState]:
        """All the images share the rows' conditions."""
        model, config, shape = self.model, config_of(work), self._shape(size)
        conditions = [model.condition(tensors, scales, shape[1:]) for tensors in rows]
        if work.references.images:
            conditions[0] = self._references.add_to(conditions[0], rows[0], shape[1:], work.references)
        grouped = [[row] for row in conditions] if new_cache(config, FamilyView(model)).row_by_row else [conditions]
        sigmas = sigmas_of(work.additional_information) or model.schedule(work.steps, shape[1:], work.flow_shift)
        given = initial_latents(work.additional_information)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds_of(work)]  # the same on every device
        sources: Sequence[Source | None] = [None] * work.n
        if work.HasField("redrawing"):
            sources = self._sources.sample(work, generators)
        if given is None:
            noises = [torch.randn(shape, generator=generator) for generator in generators]
        else:
            noises = list(torch.from_numpy(given).view(work.n, *shape))
        states, choice = [], SolverChoice.of(work)
        for noise, source in zip(noises, sources, strict=True):
            groups = [CacheGroup(group, new_cache(config, FamilyView(model, group))) for group in grouped]
            trajectory = Trajectory(choice) if work.emit_trajectory else None
            noise = noise.to(model.device)
            states.append(DenoiseState(noise, sigmas, work.guidance, groups, model, source, choice, trajectory))
        return states

    def predict(self, states: Sequence[DenoiseState]) -> list[list[Prediction]]:
        grid = tuple(states[0].latents.shape[1:])
        passes = [list(states)] if self.model.device.type == "cpu" else self._passes(states, grid)
        return [predictions for own in passes for predictions in predict(self.model, own, grid)]

    def _passes(self, states: Sequence[DenoiseState], grid: Grid) -> list[list[DenoiseState]]:
        """Splits a step's images into passes of up to `GPU_PASS_TOKENS`. A larger image has a pass to itself."""
        passes: list[list[DenoiseState]] = []
        room = 0
        for state in states:
            tokens = self.model.image_tokens(grid) * sum(len(group.conditions) for group in state.groups)
            if tokens > room:
                passes.append([])
                room = GPU_PASS_TOKENS
            passes[-1].append(state)
            room -= tokens
        return passes

    @torch.inference_mode()
    def decode(self, result: Tensor) -> PIL.Image.Image:
        with self._autoencoder:
            return to_picture(decode_within_memory(self.model.decode, result, self._tile, self.model.geometry.scale))

    @torch.inference_mode()
    def _encode(self, levels: Tensor) -> Tensor:
        model = self.model
        with self._autoencoder:
            pixels = levels.to(model.device) / 127.5 - 1
            return encode_within_memory(model.posterior, pixels, self._tile, model.geometry.scale)

    def _shape(self, size: SizeChoice) -> tuple[int, ...]:
        return self.model.geometry.latent_shape(size.width, size.height)
