"""A denoise step of Z-Image-Turbo and of Qwen-Image in bfloat16 on $DEVICE, against diffusers. Both are compiled.

The weights are random, which a step's time does not depend on, and the two sides share them. On a CPU the models are
tiny, which only shows that it runs.
"""

import gc
import os
import tempfile
from pathlib import Path

import diffusers
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.config.checkpoint import Checkpoint
from baton_services.models import loader_of
from baton_services.models.diffusion.dit import patches
from baton_services.runtime.device import use
from baton_services.stages.dit.caches import new_cache
from baton_services.stages.dit.denoise import predict
from baton_services.stages.dit.denoise_state import CacheGroup, DenoiseState, FamilyView
from baton_services.weights.build import BuildConfig
from baton_services.weights.parts import Parts
from tests.benchmarks.common import Row, median_seconds
from tests.support.real_size import write_dit_configs

DEVICE = torch.device(os.environ.get("DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
SIDE, STEPS, ROUNDS = (1024, 4, 3) if ON_GPU else (128, 2, 1)
TEXT_TOKENS = 64
TARGET = 1.1 if ON_GPU else None
SGLANG_MS = {"Z-Image-Turbo": 90, "Qwen-Image": 249}  # a step on an H100, as that project publishes it
GUIDANCE = {"Z-Image-Turbo": 0, "Qwen-Image": 4}  # with guidance, a step has two passes
TINY = {
    "Z-Image-Turbo": {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "n_refiner_layers": 1},
    "Qwen-Image": {"num_attention_heads": 2, "num_layers": 2},
}
# `use` switches cuDNN's attention off for the process. diffusers gets all of torch's kernels, as by default.
ALL_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def random_weights(network):
    weights = {}
    for name, shaped in network.named_parameters():
        weight = weights[name] = torch.empty(shaped.shape, device=DEVICE, dtype=torch.bfloat16)
        if weight.ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.fill_(0 if name.endswith("bias") else 1)
    return weights


def build_both(checkpoint):
    """Baton's model and diffusers' pipeline, with no encoder and no weights in the autoencoder."""
    build = BuildConfig("dit", False, DEVICE, torch.bfloat16, compile=True)
    parts = Parts(checkpoint, build, reading=False)
    model, transformer = loader_of(checkpoint).dit(parts), parts.network("transformer")
    torch.manual_seed(0)
    weights = random_weights(transformer)
    for network in (model.transformer, transformer):
        network.load_state_dict(weights, assign=True)
        network.to(DEVICE)  # its buffers
    model.ready(build).compile_blocks(build.backends)
    transformer.compile_repeated_blocks(fullgraph=True, dynamic=False)
    kind = getattr(diffusers, checkpoint.json("model_index.json")["_class_name"])
    pipeline = kind(parts.scheduler(), vae=None, text_encoder=None, tokenizer=None, transformer=transformer)
    pipeline.set_progress_bar_config(disable=True)
    return model, pipeline, build.backends.running


def denoise_with_baton(model, texts, noise, guidance):
    grid = tuple(noise.shape[1:])
    conditions = [model.condition({"hidden_states": text}, {}, grid) for text in texts]
    groups = [CacheGroup(conditions, new_cache(None, FamilyView(model, conditions)))]
    state = DenoiseState(noise, model.schedule(STEPS, grid, 0), guidance, groups, model)
    while not state.done:
        state.advance(*predict(model, [state], grid))
    return state.latents[None]


def denoise_with_diffusers(pipeline, texts, noise, guidance):
    if isinstance(pipeline, diffusers.ZImagePipeline):
        inputs = {"prompt_embeds": texts, "latents": noise[None], "guidance_scale": guidance}
    else:
        inputs = {"prompt_embeds": texts[0][None], "negative_prompt_embeds": texts[1][None], "true_cfg_scale": guidance}
        inputs["latents"] = patches(noise[None])
    with sdpa_kernel(ALL_KERNELS):
        return pipeline(width=SIDE, height=SIDE, num_inference_steps=STEPS, output_type="latent", **inputs).images


def compare(name, folder):
    checkpoint = Checkpoint(str(write_dit_configs(folder, name, **({} if ON_GPU else TINY[name]))))
    model, pipeline, backends = build_both(checkpoint)
    guidance, width = GUIDANCE[name], model.reads["hidden_states"].shape[1]
    texts = list(torch.randn(2 if guidance else 1, TEXT_TOKENS, width, device=DEVICE, dtype=torch.bfloat16))
    noise = torch.randn(model.geometry.latent_shape(SIDE, SIDE), device=DEVICE)
    latents = {}

    def timed(denoise, runner):
        def run():
            latents[denoise] = denoise(runner, texts, noise, guidance).float().cpu()  # the copy waits for the device

        return run

    actions = timed(denoise_with_baton, model), timed(denoise_with_diffusers, pipeline)
    ours_ms, theirs_ms = (1000 * seconds / STEPS for seconds in median_seconds(*actions, rounds=ROUNDS))
    ours, theirs = latents.values()
    difference = ((ours if ours.shape == theirs.shape else patches(ours)) - theirs).norm() / theirs.norm()
    running = ", ".join(f"{job}: {backend}" for job, backend in backends.items())
    detail = f"{ours_ms:.0f} ms against {theirs_ms:.0f} ms"
    if ON_GPU:
        detail += f", beside SGLang's published {SGLANG_MS[name]} ms on an H100"
    detail += f"; the latents differ by {difference:.1%}; {running}"
    return Row(f"{name}: speed of a step / diffusers, both compiled", theirs_ms / ours_ms, detail, at_least=TARGET)


def measure():
    print(f"| On {torch.cuda.get_device_name(DEVICE) if ON_GPU else 'the CPU, with tiny models'} | | | | |")
    use(torch.device(DEVICE.type, 0))
    for name in SGLANG_MS:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            row = compare(name, Path(folder))
        yield row
        torch.compiler.reset()
        gc.collect()  # a model's blocks refer to it, so its weights wait for the collector
