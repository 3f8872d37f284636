"""The device, dtype and threads that a worker computes with."""

import mmap
import threading
from collections.abc import Callable

import torch

from baton.errors import unusable
from baton.settings import Dtype

_WEIGHTS_PER_THREAD = 8_000_000  # a smaller model's operations are too short to gain from another thread


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise unusable(f"device: {name} was asked for, and torch finds {torch.cuda.device_count()} CUDA devices")
    return device


def pick_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    return torch.bfloat16 if device.type == "cuda" or cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    """Without the instructions, bfloat16 is emulated, several times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class Cores:
    """Divides the cores among a launcher's busy workers, step by step.

    Workers that each spin a thread on every core slow one another several times over, and a fixed split leaves
    cores idle while one stage waits for the other. So they share a table, in which each has a byte: its busy threads.
    """

    def __init__(self, threads: int | None, table: tuple[int, int] | None, weights: int) -> None:
        self._fixed = threads
        self._all = torch.get_num_threads()
        self._useful = weights // _WEIGHTS_PER_THREAD
        descriptor, self._slot = table or (-1, 0)  # alone, it has a table of its own
        self._table = mmap.mmap(descriptor, 0 if table else 1)
        self._busy: set[int] = set()
        self._lock = threading.Lock()

    def claim(self) -> None:
        """For the calling thread, like torch's thread count."""
        self._mark(self._busy.add)
        threads = self._fixed or max(1, min(self._useful, self._all // sum(self._table[:])))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def release(self) -> None:
        self._mark(self._busy.discard)

    def _mark(self, change: Callable[[int], None]) -> None:
        with self._lock:
            change(threading.get_ident())
            self._table[self._slot] = len(self._busy)
