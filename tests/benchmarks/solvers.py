"""The fitted solver against plain steps and diffusers' solvers at equal passes, on seeds that no fitting saw."""

import statistics
import tempfile
from functools import partial

import diffusers
import numpy as np
import torch
from PIL import Image

from tests.benchmarks.common import Row, concurrently, serve_miniature
from tests.benchmarks.step_caches import OBJECTS, SETTINGS
from tests.support.cases import psnr
from tests.support.processes import BATON, running, started
from tests.support.stock import CIFAR, load_cifar

SEEDS = range(2000, 2032)
REQUESTS = [{"prompt": f"a {OBJECTS[seed % 11]} {SETTINGS[seed % 6]}", "seed": seed} for seed in SEEDS]
CIFAR_PASSES = 8
CONVERGED_STEPS = 60  # of third-order UniPC
PEERS = {
    "DPM-Solver++": (diffusers.DPMSolverMultistepScheduler, {}),
    "UniPC": (diffusers.UniPCMultistepScheduler, {}),
    "third-order UniPC": (diffusers.UniPCMultistepScheduler, {"solver_order": 3}),
    "DEIS": (diffusers.DEISMultistepScheduler, {}),
}


def mean_psnr(pictures, references):
    return statistics.fmean(map(psnr, pictures, references))


def best_of(pictures_by_name, references):
    decibels, name = max((mean_psnr(pictures, references), name) for name, pictures in pictures_by_name.items())
    return decibels, f"{decibels:.1f} for {name}"


def served_pictures(address, requests, **change):
    results = concurrently(address, [request | change for request in requests], 16)
    assert not any(result.notices for result in results), results[0].notices
    return [result.images[0].to_pil() for result in results], results[0].steps.computed


def calibrate(address, folder, *flags):
    with started(BATON, "calibrate", "--target", address, "-o", folder, *flags) as run:
        assert run.process.wait() == 0, run.log.read_text()


@torch.inference_mode()
def diffusers_pictures(pipeline, kind, steps, **keys):
    scheduler = kind.from_config(pipeline.scheduler.config, **keys)
    scheduler.set_timesteps(steps)
    latents = torch.cat([torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in SEEDS])
    for timestep in scheduler.timesteps:
        latents = scheduler.step(pipeline.unet(latents, timestep).sample, timestep, latents).prev_sample
    levels = ((latents / 2 + 0.5).clamp(0, 1) * 255).round().permute(0, 2, 3, 1).numpy().astype(np.uint8)
    return list(map(Image.fromarray, levels))


def miniature_rows():
    with serve_miniature() as served:
        references, _ = served_pictures(served.address, REQUESTS)

        def score(**change):
            pictures, computed = served_pictures(served.address, REQUESTS, **change)
            return mean_psnr(pictures, references), computed

        for title, change in (("fitted solver", {"solver": "fitted"}), ("`fast` preset", {"preset": "fast"})):
            decibels, passes = score(**change)
            others = {name: score(solver=name, steps=round(passes))[0] for name in ("euler", "dpmpp_2m", "unipc")}
            detail = ", ".join(f"{value:.1f} for `{name}`" for name, value in others.items())
            yield Row(f"Miniature, {title}, {passes:g} passes: dB against 50 steps", decibels, detail, at_least=40)


def cifar_rows():
    requests, flags = [{"seed": seed} for seed in SEEDS], ["--dtype", "float32", "--device", "cpu"]
    with tempfile.TemporaryDirectory() as folder:
        with running("serve", CIFAR, *flags) as served:
            calibrate(served.address, folder, "--solver", "fitted", "--passes", CIFAR_PASSES)
        with running("serve", CIFAR, *flags, "--calibration", folder) as served:
            fitted, passes = served_pictures(served.address, requests, solver="fitted")
    assert passes == CIFAR_PASSES

    pipeline = load_cifar()
    pipeline.unet.to(memory_format=torch.channels_last)
    draw = partial(diffusers_pictures, pipeline)
    plain, stock = {}, {}
    for spacing in ("leading", "trailing", "linspace"):
        draw_few = partial(draw, steps=CIFAR_PASSES, timestep_spacing=spacing)
        for name, clips in (("DDIM", True), ("unclipped DDIM", False)):
            plain[f"{name}, {spacing}"] = draw_few(diffusers.DDIMScheduler, clip_sample=clips)
        for name, (kind, keys) in PEERS.items():
            stock[f"{name}, {spacing}"] = draw_few(kind, **keys)

    references = {
        "50 steps of DDIM": draw(diffusers.DDIMScheduler, 50),
        "a converged run": draw(diffusers.UniPCMultistepScheduler, CONVERGED_STEPS, solver_order=3),
    }
    for (title, wanted), (least, lead) in zip(references.items(), ((40, 5), (None, None)), strict=True):
        decibels = mean_psnr(fitted, wanted)
        yield Row(f"DDPM, 8 fitted passes: dB against {title}", decibels, best_of(plain, wanted)[1], least)
        best, detail = best_of(stock, wanted)
        yield Row("The same, above the best stock solver", decibels - best, detail, lead)
    teacher = mean_psnr(*references.values())
    yield Row("DDPM, 50 steps of DDIM: dB against a converged run", teacher, "The fitted solver's teacher")


def measure():
    yield from miniature_rows()
    yield from cifar_rows()
