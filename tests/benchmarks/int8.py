"""Quantized weights against float32: speed on the mid-size model, and what they change in trained ones."""

import statistics

import torch

from baton.config.checkpoint import MINIATURE
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row as Tokens
from baton_services.stages.dit.scheduler import Scheduler
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, median_seconds, mid_size_folder
from tests.support.cases import psnr
from tests.support.in_process import InProcess

PROMPTS = [
    f"a {thing} {place}" for thing in ("fox", "owl", "rocket", "cactus") for place in ("at night", "in the snow")
]


def denoise_step(stack):
    work = stack.work("a red teapot", mode="direct", size=MID_SIZE_PICTURE, steps=50, guidance=5, seed=0)
    job, scheduler = stack.dit_job(work), Scheduler(stack.runner, 1)
    return lambda: scheduler.step([job], [])


def decode_step(stack):
    row = Tokens(list(range(64)))
    row.needs_logits = True
    stack.store.reserve(row)
    forward(stack.ar, stack.store, [Span(row, 0, 63)])
    return lambda: forward(stack.ar, stack.store, [Span(row, 63, 64)])


def speed(quantize):
    stacks = [InProcess(mid_size_folder(), quantize=kind) for kind in (quantize, None)]
    for name, step, rounds in (("Denoise", denoise_step, 3), ("Decode", decode_step, 30)):
        small, full = median_seconds(*map(step, stacks), rounds=rounds)
        detail = f"{1000 * small:.0f} ms against {1000 * full:.0f} ms"
        yield Row(f"{name} speed, {quantize} / float32", full / small, detail)


def quality(quantize):
    stacks = [InProcess(MINIATURE, quantize=kind) for kind in (quantize, None)]
    scores = [
        psnr(*(stack.draw(stack.dit_job(stack.work(prompt, temperature=0, seed=seed))) for stack in stacks))
        for seed, prompt in enumerate(PROMPTS * 2)
    ]
    detail = f"The median of {len(scores)}; the worst is {min(scores):.1f}"
    return Row(f"The miniature in {quantize} against float32, dB", statistics.median(scores), detail)


@torch.inference_mode()
def measure():
    for quantize in ("int8", "fp8", "int4"):
        yield from speed(quantize)
        yield quality(quantize)
