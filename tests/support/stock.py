"""Pipelines that take no prompt (the real CIFAR-10 one and tiny random ones), and running stock jobs in process."""

import threading

import diffusers
import torch

from baton_services.stages.dit.scheduler import Scheduler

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


def job_for(stack, scales=None, **options):
    return stack.dit_job(stack.work(**options), scales=scales)


@torch.inference_mode()
def run(runner, arrivals, max_batch=8):
    """`arrivals` has the pass before which each job comes."""
    scheduler, now = Scheduler(runner, max_batch), 0
    while not all(job.finished for job in arrivals):
        if ready := [job for job, arrival in arrivals.items() if arrival <= now and not job.finished]:
            scheduler.step(ready, [])
        now += 1
    for job in arrivals:
        job.release()


def pictures_of(stack, requests, arrivals=None):
    """Draws the requests together."""
    jobs = [job_for(stack, **request) for request in requests]
    run(stack.runner, dict(zip(jobs, arrivals or [0] * len(jobs), strict=True)))
    for job in jobs:
        if job.error:
            raise job.error
    return [job.results[0] for job in jobs]


def paused_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pipeline"]


def in_batons_terms(request):
    """A request of the zoo's, with its ControlNet's name, and with the model's own pixels outside a mask."""
    request = request | {"options": dict(request.get("options", {}))}
    if "true_cfg_scale" in request["options"]:
        request["true_cfg_scale"] = request["options"].pop("true_cfg_scale")
    if "control" in request:
        request["control"] = {"edges": request["control"]}
    return request | ({"keep_unmasked": False} if "mask" in request else {})
