"""A second edit of one picture against the first, on the mid-size model with a vision tower."""

import statistics

import numpy as np
from PIL import Image

from baton import Client
from tests.benchmarks.common import MID_SIZE, MID_SIZE_PICTURE, Row
from tests.support.cases import ROOT
from tests.support.processes import running
from tests.support.random_model import write_random_checkpoint

TOWER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 6}
OPTIONS = {"mode": "direct", "size": MID_SIZE_PICTURE, "steps": 1}


def measure():
    write_random_checkpoint(
        folder := ROOT / "build/mid-size-with-tower", 512, **MID_SIZE, vit=TOWER, vit_aligner={"input_dim": 384}
    )
    with running("serve", folder, "--dtype", "float32", "--device", "cpu") as served, Client(served.address) as client:

        def until_denoising(prompt, path):
            timings = client.generate(prompt, images=[path], **OPTIONS).timings
            return timings.total_s - timings.stages[-1].run_s

        pairs = []
        for seed in range(4):
            pixels = np.random.default_rng(seed).integers(256, size=(1024, 1024, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path := folder / "input.jpg")
            pairs.append([until_denoising(prompt, path) for prompt in ("add a red teapot", "make it night")])
    first, second = map(statistics.median, zip(*pairs[1:], strict=True))
    detail = f"{first * 1e3:.0f} ms against {second * 1e3:.0f} ms"
    yield Row("Time to the first denoise step, first edit / second", first / second, detail, at_least=5)
