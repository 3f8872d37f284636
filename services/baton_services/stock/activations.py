"""Counts the memory that a stock pipeline's passes need, by answering one call's pauses on the meta device."""

from contextlib import closing, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor
from torch.utils import _pytree as pytree

from baton.config.topology import VAE_STAGE
from baton_services.runtime.peak_memory import PeakMemory
from baton_services.stock.merging import Pass
from baton_services.stock.model import StockModel, Task
from baton_services.stock.networks import NetworkCall, cast_floats
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.previews import kind_of
from baton_services.stock.samples import default_size, sample_inputs
from baton_services.stock.video import default_frames
from baton_services.weights.build import META, BuildConfig, cast_on_meta

GPU_PASS_PIXELS = 4 * 1024 * 1024  # over all of a pass's rows. More would add memory, and no speed


def count_activations(model: StockModel, task: Task, build: BuildConfig, batch: int) -> dict[str, int]:
    """`model` is hollow. The call has the task's usual size. A pass of several needs as much for each."""
    width, height = default_size(model, task)
    peaks, rows = {"encode": 0, "denoise": 0, "decode": 0}, 1
    on_meta: dict[str, Any] = {}
    frames = default_frames(task.sibling) if task.sibling.makes_videos else 1
    inputs = sample_inputs(model, task, 2, side=max(width, height), width=width, height=height, frames=frames)
    counted: dict[Any, Any] = {}
    with model.imitating(), closing(PipelineCall(model, inputs, 0)) as call:
        with PeakMemory() as memory:
            request = call.run_until(lambda own: own.network not in model.encoders)
        if build.kind == "encoder":
            return {"encode": memory.peak * build.dtype.itemsize // model.dtype.itemsize}
        while request:
            if request.network not in on_meta:
                on_meta[request.network] = model.components.without_weights(request.network)
                cast_on_meta(on_meta[request.network], build.dtype)
            kind = kind_of(request), request.method
            if kind not in counted:
                counted[kind], peak = run_on_meta(on_meta[request.network], request, build.dtype)
                work = "denoise" if request.is_pass else request.method
                peaks[work] = max(peaks[work], peak)
                rows = Pass(request).rows if request.is_pass else rows
            if request.method == "decode":
                break
            call.resume(counted[kind])
            request = call.run_until(lambda own: own.network not in model.encoders)
    if build.device.type != "cpu":
        batch = max(1, min(batch, GPU_PASS_PIXELS // (rows * width * height * frames)))
    if build.stage == VAE_STAGE:
        return peaks | {"encode": 0, "denoise": 0, "batch": 1}
    return peaks | {"denoise": batch * peaks["denoise"], "batch": batch}


def run_on_meta(network: Any, call: NetworkCall, dtype: torch.dtype) -> tuple[Any, int]:
    """Returns zeros in the output's shapes, and the peak."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(META), (call.args, call.kwargs))
    with PeakMemory() as memory, patch("torch.autocast", lambda *_, **__: nullcontext()):  # it knows no meta device
        output = getattr(network, call.method)(*cast_floats(args, dtype), **cast_floats(kwargs, dtype))

    def zeros(leaf: Any) -> Any:
        if isinstance(leaf, DiagonalGaussianDistribution):
            return DiagonalGaussianDistribution(zeros(leaf.parameters))
        return torch.zeros(()).expand(leaf.shape) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(zeros, output), memory.peak
