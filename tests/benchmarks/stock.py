"""DDPM on the real CIFAR-10 weights, served, against diffusers' pipeline in this process."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from baton import Client
from tests.benchmarks.common import Row, median_seconds
from tests.support.cases import psnr
from tests.support.processes import running
from tests.support.stock import CIFAR, draw_stock, load_cifar

STEPS = 50
MIXED_STEPS = [30, 16, 26, 20, 28, 18, 24, 22]
ARRIVAL_GAP_S = 0.4


def measure():
    pipeline, mean_steps = load_cifar(), sum(MIXED_STEPS) // len(MIXED_STEPS)
    with running("serve", CIFAR, "--dtype=float32", "--device=cpu") as served, Client(served.address) as client:

        def arrive(number):
            time.sleep(number * ARRIVAL_GAP_S)
            return client.generate(seed=number, steps=MIXED_STEPS[number]).images[0].to_pil()

        def mixed():
            with ThreadPoolExecutor(len(MIXED_STEPS)) as pool:
                return list(pool.map(arrive, range(len(MIXED_STEPS))))

        def their_batch():
            pipeline(len(MIXED_STEPS), torch.Generator().manual_seed(0), mean_steps)

        alone = psnr(client.generate(seed=0, steps=STEPS).images[0].to_pil(), draw_stock(pipeline, 0, STEPS))
        worst = min(psnr(ours, draw_stock(pipeline, seed, MIXED_STEPS[seed])) for seed, ours in enumerate(mixed()))
        detail = f"The worst of 9: {min(alone, 99):.0f} alone, and 8 in a mixed batch. 99 stands for equal pixels"
        yield Row("DDPM: served picture against diffusers', dB", min(alone, worst, 99), detail, at_least=50)

        theirs_s, ours_s = median_seconds(
            lambda: draw_stock(pipeline, 0, STEPS), lambda: client.generate(seed=0, steps=STEPS), rounds=5
        )
        detail = f"{ours_s:.2f} s against {theirs_s:.2f} s"
        yield Row("DDPM: speed of one request / diffusers", theirs_s / ours_s, detail, at_least=0.95)

        theirs, ours = (sum(MIXED_STEPS) / seconds for seconds in median_seconds(their_batch, mixed, rounds=3))
        detail = f"{ours:.1f} against {theirs:.1f} passes of one image a second"
        yield Row("DDPM: 8 mixed requests / diffusers' batch of 8", ours / theirs, detail, at_least=0.9)
