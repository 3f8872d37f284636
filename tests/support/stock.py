"""diffusers' pipelines that take no prompt: the real CIFAR-10 one, and tiny random ones."""

import diffusers
import torch

CIFAR = "google/ddpm-cifar10-32"


def tiny_unet(channels=3, size=16):
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        sample_size=size,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    ).eval()


def saved_stock(folder, pipeline="DDPMPipeline", scheduler="DDPMScheduler", keys=None, **sizes):
    """Returns it as diffusers loads it again. Many DDIM steps on random weights magnify even the rounding of a copy."""
    kind = getattr(diffusers, pipeline)
    kind(tiny_unet(**sizes), getattr(diffusers, scheduler)(**keys or {})).save_pretrained(folder)
    loaded = kind.from_pretrained(folder)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def load_cifar():
    """As a user of diffusers loads it."""
    pipeline = diffusers.DDPMPipeline.from_pretrained(CIFAR, use_safetensors=True)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw_stock(pipeline, seed, steps):
    return pipeline(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed)).images[0]
