"""Tells a device that is full, which costs a request, from one that is broken, which ends the worker."""

import re

import grpc
import torch

from baton.errors import BatonError, summary


def is_out_of_memory(error: BaseException | None) -> bool:
    """The CPU's allocator, pinned memory and cuBLAS say so only in words."""
    said = re.search("can't allocate memory|out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


def out_of_memory() -> BatonError:
    return BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the worker's device has no memory left for this request")


def check_device(device: torch.device) -> None:
    """After some faults every CUDA call fails until the process ends."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        raise BatonError(grpc.StatusCode.INTERNAL, f"{device} has failed for good ({summary(error)})") from error
