"""The most that a published model's workers hold of one card together, counted on the meta device for 1024 x 1024.

It is the plan that `baton serve --device-memory` makes, with the activations, CUDA's overhead and the least state.
"""

import tempfile
from pathlib import Path

import torch

from baton.config.settings import WorkerSettings
from baton_services.models import loader_of
from baton_services.runtime.activations import count_activations
from baton_services.runtime.device_load import DeviceLoad
from baton_services.runtime.memory_demands import degrees_for, demands_of, least_offloading
from baton_services.runtime.memory_plan import build_for
from tests.benchmarks.common import Row
from tests.support.real_size import write_pipeline_configs

GB = 10**9
# The model, the card, the settings, and whether the transformer must stay on the card for all of a picture's steps.
TARGETS = [
    ("Qwen-Image", 16, {}, False),
    ("Qwen-Image", 24, {"quantize": "fp8", "max_batch": 1}, True),
    ("FLUX.1-dev", 16, {}, False),
    ("FLUX.1-dev", 24, {"quantize": "fp8"}, True),
    ("Z-Image-Turbo", 8, {}, False),
]


def options_of(settings):
    checkpoint = settings.open()
    build = build_for(checkpoint, settings, torch.device("cuda:0"))
    estimate = loader_of(checkpoint).estimate(checkpoint, build)
    activations = count_activations(checkpoint, settings, build)
    assert activations, "the count would leave out the activations"
    degrees = degrees_for(checkpoint, settings, build, estimate)
    return demands_of(settings, build, estimate, activations, degrees, settings.device_memory, host_free=2**60)


def plan(folder, size, keeps_transformer, **keys):
    workers = [WorkerSettings(kind=kind, model=str(folder), device_memory=size, **keys) for kind in ("encoder", "dit")]
    encoder, dit = map(options_of, workers)
    return DeviceLoad(least_offloading([encoder, dit[:2] if keeps_transformer else dit]))


def measure():
    for name, size, keys, keeps_transformer in TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            load = plan(write_pipeline_configs(Path(folder), name), size * GB, keeps_transformer, **keys)
        peak = load.free - load.spare + sum(demand.least_state for demand in load.demands)
        chosen = ", ".join(f"{demand.kind}: {demand.offload}" for demand in load.demands)
        host = sum(demand.host_weights for demand in load.demands)
        flags = "".join(f" --{key.replace('_', '-')} {value}" for key, value in keys.items())
        detail = f"{peak / GB:.1f} GB, and {host / GB:.1f} GB of the host's; offloaded {chosen}"
        yield Row(f"{name}{flags}: counted peak / {size} GB", peak / (size * GB), detail, at_most=1)
