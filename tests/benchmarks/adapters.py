"""A batch with four different adapters against the same batch with none, in each stage."""

from functools import partial

from transformers import AutoModelForCausalLM

from tests.benchmarks.common import (
    MID_SIZE_PICTURE,
    Row,
    concurrently,
    median_seconds,
    mid_size_folder,
    serve_smol,
    words,
)
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import ROOT
from tests.support.causal_lms import SMOL
from tests.support.processes import running

NAMES = "abcd"


def flags_for(network, targets):
    for seed, name in enumerate(NAMES):
        network = with_adapter(network, ROOT / "build" / name, seed, 0.001, r=8, target_modules=targets).unload()
        yield f"--adapter={name}={ROOT / 'build' / name}"


def row(name, address, requests):
    tuned = [request | {"adapters": NAMES[number % 4]} for number, request in enumerate(requests)]
    for batch in (tuned, requests):
        assert all(r.finish_reason == "length" or r.images for r in concurrently(address, batch, len(batch)))
    with_s, without_s = median_seconds(
        *(partial(concurrently, address, b, len(b)) for b in (tuned, requests)), rounds=2
    )
    detail = f"{with_s:.1f} s against {without_s:.1f} s"
    return Row(f"Speed with four adapters / with none, {name}", without_s / with_s, detail, at_least=0.8)


def measure():
    flags = list(flags_for(AutoModelForCausalLM.from_pretrained(SMOL), "all-linear"))
    with serve_smol("--no-cache", *flags) as served:
        requests = [
            {"prompt": f"Write a long story with these words: {words(20, i)}", "max_tokens": 32} for i in range(16)
        ]
        yield row("16 SmolLM2 streams", served.address, requests)
    flags = list(flags_for(linear_layers(mid_size_folder()), HUNYUAN_LAYERS))
    with running("serve", mid_size_folder(), "--dtype", "float32", "--device", "cpu", "--no-cache", *flags) as served:
        request = {"prompt": "a red teapot", "size": MID_SIZE_PICTURE, "guidance": 1, "steps": 2}
        yield row("4 mid-size images", served.address, [request] * 4)
