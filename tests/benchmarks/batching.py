"""Many miniature requests at once: throughput, likeness to each image alone, and the DiT worker's memory."""

import psutil
import torch

from baton.cli.sample_prompts import prompt_for
from baton.config.checkpoint import MINIATURE
from baton.config.step_caches import CONFIGS
from baton_services.stages.dit.pictures import encode
from tests.benchmarks.common import Row, concurrently, median_seconds, peak_memory, serve_miniature
from tests.support.cases import psnr
from tests.support.in_process import InProcess

REQUESTS = [{"prompt": prompt_for(seed), "mode": "recaption", "seed": seed} for seed in range(128)]


def throughput(address):
    stack, every_thread = InProcess(MINIATURE), torch.get_num_threads()

    def one_at_a_time(threads):
        torch.set_num_threads(threads)
        return [encode(stack.draw(stack.dit_job(stack.work(**request))), "png", 0) for request in REQUESTS[:16]]

    served_s, *serial = median_seconds(
        lambda: concurrently(address, REQUESTS[:16], 16),
        lambda: one_at_a_time(1),
        lambda: one_at_a_time(every_thread),
        rounds=2,
    )
    detail = f"{16 / served_s:.2f} against {16 / min(serial):.2f} images a second"
    return Row("16 concurrent requests / one process, one at a time", min(serial) / served_s, detail, at_least=2)


def likeness(address):
    backends = ["none", *CONFIGS]
    mixed = [
        request | {"cache_backend": backends[i % 6], "steps": 20 + 2 * i, "guidance": [2.5, 1, 5, 4][i % 4]}
        for i, request in enumerate(REQUESTS[:16])
    ]
    pairs = zip(concurrently(address, mixed, 16), concurrently(address, mixed, 1), strict=True)
    worst = min(psnr(a.images[0].to_pil(), b.images[0].to_pil()) for a, b in pairs)
    return Row("An image in a mixed batch against alone, dB", worst, "The worst of 16", at_least=45)


def measure():
    with serve_miniature() as served:
        yield throughput(served.address)
        yield likeness(served.address)
        worker = psutil.Process(served.child("worker dit").pid)
        before = peak_memory(worker.pid)
        concurrently(served.address, REQUESTS, len(REQUESTS))
        after = peak_memory(worker.pid)
    detail = f"{after >> 20} against {before >> 20} MiB; all finished"
    yield Row("DiT worker's peak memory, 128 requests at once / 16", after / before, detail)
