"""Tells running out of memory, which fails one request, from a broken device, which ends the worker."""

import re

import grpc
import torch

from baton.errors import OUT_OF_MEMORY, BatonError, summary


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also matches the message, since the CPU's allocator, pinned memory and cuBLAS have no exception type for it."""
    said = re.search("can't allocate memory|out of memory|ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(said)


def out_of_memory() -> BatonError:
    return BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, OUT_OF_MEMORY)


def check_device(device: torch.device) -> None:
    """Raises if the device is broken: after some faults, every CUDA call fails until the process ends."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        raise BatonError(grpc.StatusCode.INTERNAL, f"{device} has failed for good ({summary(error)})") from error


def not_finite() -> BatonError:
    return BatonError(grpc.StatusCode.INTERNAL, "the image's values are not finite")
