"""The mid-size model, the table's rows, and clocks."""

import asyncio
import platform
import random
import re
import statistics
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from baton import AsyncClient
from baton_services.runtime.device import cpu_has_bfloat16
from tests.support.cases import ROOT
from tests.support.causal_lms import SMOL
from tests.support.processes import running
from tests.support.random_model import write_random_checkpoint

MID_SIZE = {
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "attention_head_dim": 128,
    "num_experts": 16,
    "moe_topk": 4,
    "num_shared_expert": 1,
    "moe_intermediate_size": 768,
    "patch_embed_hidden_dim": 256,
    "vocab_size": 32768,
    "max_position_embeddings": 8192,
}
MID_SIZE_PICTURE = "512x512"  # 1,024 image tokens
_WORDS = [
    "river",
    "stone",
    "night",
    "garden",
    "ship",
    "letter",
    "king",
    "winter",
    "road",
    "fire",
    "bird",
    "island",
    "music",
    "door",
    "storm",
    "child",
]


@cache
def mid_size_folder():
    folder = ROOT / "build/mid-size"
    write_random_checkpoint(folder, 512, **MID_SIZE)
    return folder


@dataclass
class Row:
    measure: str
    ratio: float
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self):
        target = met = "-"
        if self.at_least:
            target, met = f"≥ {self.at_least}", "yes" if self.ratio >= self.at_least else "**no**"
        if self.at_most:
            target, met = f"≤ {self.at_most}", "yes" if self.ratio <= self.at_most else "**no**"
        return f"| {self.measure} | {self.ratio:.3g} | {target} | {met} | {self.detail} |"


def hardware():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    cpu = f"{named[1] if named else platform.machine()}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
    instructions = (
        f"{torch.backends.cpu.get_cpu_capability()}, {'with' if cpu_has_bfloat16() else 'no'} bf16 instructions"
    )
    return f"{cpu}; {instructions}; torch {torch.__version__}, {torch.get_num_threads()} threads"


def median_seconds(*actions, rounds):
    """Each action's median time. They take turns, so that a slow spell of the machine hits them alike."""
    times = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, own in zip(actions, times, strict=True):
            started = time.perf_counter()
            action()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]  # the first round warms up


def serve_miniature(*flags):
    return running("serve", "--dtype", "float32", "--device", "cpu", "--no-cache", *flags)


def serve_smol(*flags):
    return running("serve", SMOL, "--dtype", "float32", "--device", "cpu", *flags)


def concurrently(address, requests, at_once):
    """The results of these requests, each a mapping of options."""

    async def main():
        room = asyncio.Semaphore(at_once)

        async def one(options):
            async with room:
                return await client.generate(**options)

        async with AsyncClient(address) as client:
            return await asyncio.gather(*map(one, requests))

    return asyncio.run(main())


def words(count, seed):
    """Text of one SmolLM2 token for each word."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def peak_memory(pid="self"):
    """The most resident bytes that a process has had, as Linux counts them."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
