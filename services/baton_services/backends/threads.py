"""Splits a batch's rows among a CPU's threads, which is faster than splitting every operation among them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache

import torch


def use_one_thread() -> None:
    torch.get_num_threads()  # torch initializes a thread's count lazily, which would undo the next line
    torch.set_num_threads(1)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1024, "rows", use_one_thread)  # it starts only as many as are needed at once


def run_rows_in_parallel(run: Callable[[list[int]], None], rows: list[int], device: torch.device) -> None:
    """Splits the rows among as many threads as the caller has. With fewer rows than that, the caller runs them all."""
    threads = torch.get_num_threads()
    if device.type != "cpu" or not 1 < threads <= len(rows):
        return run(rows)
    shares = (rows[len(rows) * i // threads : len(rows) * (i + 1) // threads] for i in range(threads))
    calls = [_pool().submit(copy_context().run, torch.inference_mode()(run), share) for share in shares]
    wait(calls)
    for call in calls:
        call.result()
