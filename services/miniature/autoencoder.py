"""Trains the autoencoder: both halves first, then the decoder alone on the placements that the transformer draws."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton_services.models.hunyuan_image3.config import VaeConfig
from baton_services.models.hunyuan_image3.vae import Decoder, Encoder
from miniature import scenes
from miniature.optimize import Losses, train

JOINT_STEPS = 3000
DECODER_STEPS = 2400
BATCH = 12
# Noise on the latents, in deviations. It teaches the decoder to forgive the transformer's errors.
JOINT_NOISE, DECODER_NOISE = 0.12, 0.25


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.config = VaeConfig(
            block_out_channels=[16, 32, 64, 64, 128],
            latent_channels=32,
            layers_per_block=0,
            ffactor_spatial=16,
            ffactor_temporal=1,
            norm_groups=4,
            kernel_frames=1,
        )
        torch.manual_seed(0)
        self.encoder, self.decoder = Encoder(self.config), Decoder(self.config)
        for name, weight in self.named_parameters():
            if ".conv2." in name or ".proj_out." in name:  # residual branches start as the identity
                nn.init.zeros_(weight)


def _batch(rng: random.Random, placements: list[scenes.Placement], size: int = BATCH) -> Tensor:
    shape = scenes.random_shape(rng)
    return scenes.to_pixels(
        [scenes.render(subject, shape, rng, placements) for subject in rng.choices(scenes.SEEN, k=size)]
    )


def _reconstruction(decoder: Decoder, latents: Tensor, pixels: Tensor, noise: float) -> Losses:
    decoded = decoder(latents + noise * latents.std() * torch.randn_like(latents))
    return {"mse": F.mse_loss(decoded, pixels), "l1": 0.3 * F.l1_loss(decoded, pixels)}


def train_jointly(work: Path) -> Autoencoder:
    model = Autoencoder()

    def losses(rng: random.Random) -> Losses:
        pixels = _batch(rng, scenes.EVEN)
        latents = model.encoder(pixels)
        # Large latents would drown the decoder's residual branches, whose inputs are normalised.
        return _reconstruction(model.decoder, latents, pixels, JOINT_NOISE) | {
            "scale": 0.003 * latents.std().log().square()
        }

    train(model, losses, JOINT_STEPS, 2e-3, work / "autoencoder.safetensors")
    with torch.no_grad():
        latents = model.encoder(_batch(random.Random(0), scenes.EVEN, size=256))
    model.config.shift_factor, model.config.scaling_factor = latents.mean().item(), 1 / latents.std().item()
    return model


def train_decoder(work: Path, model: Autoencoder) -> Autoencoder:
    def losses(rng: random.Random) -> Losses:
        pixels = _batch(rng, scenes.DRAWN)
        with torch.no_grad():
            latents = model.encoder(pixels)
        return _reconstruction(model.decoder, latents, pixels, DECODER_NOISE)

    train(model.decoder, losses, DECODER_STEPS, 1.5e-3, work / "decoder.safetensors")
    return model
