"""A mid-size random Wan 2.2, served against diffusers with its own export, and the memory of a long video's file."""

import ctypes
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import av
import psutil
import torch

from baton import Client
from baton.v1.stage_pb2 import VideoFormat
from baton_services.stages.dit.video_files import encode_video
from baton_services.stock.video import Video, wan_pieces
from baton_services.weights import bnb
from tests.benchmarks.common import Row, median_seconds, peak_memory
from tests.support import videos
from tests.support.cases import ROOT
from tests.support.processes import running

SIDE, FRAMES, STEPS = 128, 17, 8
M_MMAP_THRESHOLD = -3


def export(frames):
    """As diffusers' `export_to_video` does, but with Baton's settings of x264, which are faster."""
    with tempfile.TemporaryFile() as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 16, {"crf": "17", "preset": "veryfast"})
        stream.width = stream.height = SIDE
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


@torch.inference_mode()
def bytes_to_encode(frames, maps_tensors):
    """Run it in a fresh process. glibc maps a real video's tensors, and keeps these small ones in a heap with gaps."""
    if maps_tensors:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    vae, latents = videos.wan(vae_width=16).vae.eval(), torch.randn(1, 4, frames // 4 + 1, 32, 32)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    wanted = VideoFormat(format="mp4", fps=16, quality=90)
    assert encode_video(Video(None, None, None, 0), wan_pieces(vae, latents), wanted, lambda: None).frames == frames
    return peak_memory() - before


def in_new_process(function, *args):
    """A fork would inherit the free gaps of this process's heap, and fill them without a rise in its memory."""
    # The initializer imports bitsandbytes first. diffusers' own import of it would ask the hub for a kernel.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=bnb.functional) as pool:
        return pool.submit(function, *args).result()


def measure():
    folder, seeds = ROOT / "build/mid-size-wan", count()
    pipeline = videos.saved_video_pipeline(partial(videos.wan, width=384, layers=4, vae_width=16), folder)
    with running("serve", folder, "--dtype=float32", "--device=cpu") as served, Client(served.address) as client:

        def ours():
            client.generate(f"a cat {next(seeds)}", size=f"{SIDE}x{SIDE}", frames=FRAMES, steps=STEPS)

        def theirs():
            sizes = {"width": SIDE, "height": SIDE, "num_frames": FRAMES, "num_inference_steps": STEPS}
            export(videos.reference(pipeline, 0, prompt=f"a cat {next(seeds)}", **sizes)[0])

        own, other = median_seconds(ours, theirs, rounds=5)
    yield Row("Wan, one video, speed / diffusers", other / own, f"{own:.2f} s against {other:.2f} s", at_least=0.97)
    for maps_tensors, how in ((False, "glibc's defaults"), (True, "tensors mapped")):
        short, long = (in_new_process(bytes_to_encode, frames, maps_tensors) / 2**20 for frames in (33, 329))
        detail = f"{long:.0f} MiB against {short:.0f}"
        yield Row(f"Memory to decode and encode 329 frames / 33, {how}", long / short, detail, at_most=1.2)
