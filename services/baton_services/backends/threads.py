"""How a worker uses a CPU's threads."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache

import torch

_OMP_PAUSE_SOFT = 1


def use_one_thread() -> None:
    torch.get_num_threads()  # torch initializes a thread's count lazily, which would undo the next line
    torch.set_num_threads(1)


def release_threads() -> None:
    """Ends the calling thread's OpenMP helpers, which its next operation starts again.

    While a process has more of them than cores, idle ones included, GNU OpenMP sleeps between operations instead of
    spinning. Waking up then takes a sixth of a denoise step.
    """
    if pause := getattr(_openmp(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # a name is also looked up in the libraries that this one needs


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "rows", use_one_thread)  # it starts only as many as are needed at once


def run_rows_in_parallel(run: Callable[[list[int]], None], rows: list[int], device: torch.device) -> None:
    """Splits the rows among as many threads as the caller has, which is faster than splitting every operation.

    With fewer rows than that, the caller runs them all.
    """
    threads = torch.get_num_threads()
    if device.type != "cpu" or not 1 < threads <= len(rows):
        return run(rows)
    shares = (rows[len(rows) * i // threads : len(rows) * (i + 1) // threads] for i in range(threads))
    calls = [_pool().submit(copy_context().run, torch.inference_mode()(run), share) for share in shares]
    wait(calls)
    for call in calls:
        call.result()
