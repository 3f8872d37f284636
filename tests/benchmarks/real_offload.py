"""Denoise steps of Z-Image-Turbo and of Qwen-Image in bfloat16 on a GPU, with offloaded and with resident weights.

The weights are random, and the same on all sides. On the simulated device the models are tiny, which only shows that
it runs.
"""

import gc
import tempfile
from functools import partial
from pathlib import Path

import torch

from baton.config.checkpoint import Checkpoint
from baton_services.models import loader_of
from baton_services.offload.offloader import Offloader
from baton_services.runtime.device import use
from baton_services.weights.build import BuildConfig
from baton_services.weights.parts import Parts
from tests.benchmarks.common import Row, median_seconds
from tests.benchmarks.real_pipelines import GUIDANCE, STEPS, TEXT_TOKENS, TINY, denoise_with_baton, random_weights
from tests.support import gpu, simulated_cuda
from tests.support.real_size import write_dit_configs

DEVICE = torch.device("cuda:0")
IS_REAL = not simulated_cuda.is_installed()
SIDE = 1024 if IS_REAL else 64


def build_model(checkpoint, offload, weights=None):
    build = BuildConfig("dit", False, DEVICE, torch.bfloat16, offload=offload)
    model = loader_of(checkpoint).dit(Parts(checkpoint, build, reading=False))
    weights = weights or random_weights(model.transformer)
    model.transformer.load_state_dict({name: own.to(build.home) for name, own in weights.items()}, assign=True)
    model.transformer.to(build.home)  # its buffers
    model.vae = torch.nn.Identity()
    model.ready(build)
    if offload != "none":
        model.offload(Offloader(build))
    return model, weights


def compare(name, folder):
    checkpoint = Checkpoint(str(write_dit_configs(folder, name, **({} if IS_REAL else TINY[name]))))
    resident, weights = build_model(checkpoint, "none")
    streamed, _ = build_model(checkpoint, "blocks", weights)
    guidance, width = GUIDANCE[name], resident.reads["hidden_states"].shape[1]
    texts = list(torch.randn(2 if guidance else 1, TEXT_TOKENS, width, device=DEVICE, dtype=torch.bfloat16))
    noise = torch.randn(resident.geometry.latent_shape(SIDE, SIDE), device=DEVICE)
    latents = {}

    def denoise(model):
        latents[model] = denoise_with_baton(model, texts, noise, guidance).cpu()  # the copy waits for the device

    seconds = median_seconds(partial(denoise, resident), partial(denoise, streamed), rounds=2)
    resident_ms, streamed_ms = (1000 * own / STEPS for own in seconds)
    assert torch.equal(*latents.values()), "offloading has changed the latents"
    size = sum(weight.nbytes for weight in weights.values()) / 10**9
    detail = f"{streamed_ms:.0f} ms against {resident_ms:.0f} ms, for {size:.1f} GB of weights; the latents are equal"
    return Row(f"{name}: time of a step with --offload blocks / resident", streamed_ms / resident_ms, detail)


def measure():
    if gpu.DEVICE == "cpu":  # it offloads nothing
        return
    use(DEVICE)
    for name in GUIDANCE:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            row = compare(name, Path(folder))
        yield row
        gc.collect()  # a model's blocks refer to it, so its weights wait for the collector
