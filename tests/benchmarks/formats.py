"""A random FLUX.1 in each quantized format: a DiT worker's peak memory while it loads, and the picture.

The memory is what the worker takes above one that loads a tiny FLUX.1 in the same format.
"""

import tempfile
from pathlib import Path

import torch
from diffusers import GGUFQuantizationConfig

from tests.benchmarks.common import Row, peak_memory
from tests.support import single_files as files
from tests.support.cases import psnr
from tests.support.in_process import InProcess
from tests.support.pipelines import draw, saved
from tests.support.processes import running
from tests.support.quantized_repos import quantized_copy

CAT = {"prompt": "a cat", "seed": 1, "size": "64x64", "steps": 3}
FORMATS = {
    "Q4_0": "GGUF Q4_0",
    "Q8_0": "GGUF Q8_0",
    "plain": "float8",
    "new": "scaled float8",
    "nf4": "bitsandbytes nf4",
    "ao-int8": "torchao int8",
}


def write(pipeline, folder, kind, target):
    """Returns the model, its components, its transformer's bytes, and the networks as their library loads them."""
    target.mkdir()
    if kind in ("nf4", "ao-int8"):
        networks = quantized_copy(pipeline, folder, kind, target)
        return target, {}, sum(path.stat().st_size for path in target.glob("transformer/*.safetensors")), networks
    state, options = files.original(pipeline.transformer), {}
    if kind.startswith("Q"):
        file = files.save_gguf(state, target / "a.gguf", "flux", kind)
        source, options = str(file), {"quantization_config": GGUFQuantizationConfig(compute_dtype=torch.float32)}
    else:
        stored, source = files.in_float8(state, kind)  # diffusers reads no scales, so it gets the values
        file = files.save(stored, target / "a.safetensors")
    with files.flux_converter_for(pipeline.transformer.inner_dim):
        network = type(pipeline.transformer).from_single_file(
            source, config=str(folder), subfolder="transformer", **options
        )
    return folder, {"transformer": file}, file.stat().st_size, {"transformer": network}


def peak_of(model, components):
    flags = [f"--component={name}={file}" for name, file in components.items()]
    with running("worker", "dit", model, "--dtype=bfloat16", "--device=cpu", *flags) as worker:
        worker.wait_for_record("model loaded")
        return peak_memory(worker.process.pid)


def measure():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        tiny, large = saved("flux", root / "tiny"), saved("flux", root / "large", sharpness=1, width=1024, layers=12)
        for kind, title in FORMATS.items():
            *small, small_size, _ = write(tiny, root / "tiny", kind, root / f"tiny-{kind}")
            model, components, size, networks = write(large, root / "large", kind, root / kind)
            peak, size = peak_of(model, components) - peak_of(*small), size - small_size
            detail = f"{peak / 2**20:.0f} MiB for {size / 2**20:.0f} MiB"
            yield Row(f"Peak memory while loading / checkpoint, {title}", peak / size, detail, at_most=1.3)

            reference = type(large)(**large.components | networks)
            reference.set_progress_bar_config(disable=True)
            stack = InProcess(model, components=components)
            picture, wanted = stack.draw(stack.dit_job(stack.work(**CAT))), draw(reference, **CAT)
            detail = f"The unquantized model's is at {psnr(draw(large, **CAT), wanted):.0f} dB"
            yield Row(f"Picture against its library's, {title}, dB", psnr(picture, wanted), detail, at_least=45)
