"""The device, dtype and threads that a worker computes with."""

import mmap
import os
import threading
import warnings
from contextvars import ContextVar
from itertools import count
from pathlib import Path

import structlog
import torch

from baton.config.choices import Dtype
from baton.config.settings import WorkerSettings, listed_gpus
from baton.errors import summary, unusable

log = structlog.get_logger()

_DEVICE_FILES = Path("/dev")
_WEIGHTS_PER_THREAD = 8_000_000  # a smaller model's operations are too short to gain from another thread
# The id of the thread that claimed cores; its helper threads inherit it.
_busy_thread = ContextVar("busy_thread", default=0)
CPU = torch.device("cpu")


def count_gpus() -> int:
    """Counts the usable GPUs. `device_count` alone includes those whose driver is too old for torch."""
    with warnings.catch_warnings(action="ignore"):  # torch's own line is not JSON, and `why_no_gpu` says more
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str:
    """The cause and the remedy, if this machine has NVIDIA GPUs that torch cannot use. Otherwise it is empty."""
    if count_gpus() or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # they are hidden on purpose
        return ""
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "driver on your system is too old" not in str(error):
            return f"CUDA does not start ({summary(error)}); check the driver with nvidia-smi"
        return (
            f"the NVIDIA driver is too old for torch's CUDA {torch.version.cuda}; "
            "update the driver, or install a torch that is built for the CUDA version that nvidia-smi shows"
        )
    return ""


def use(device: torch.device) -> None:
    """Selects the device for the calling thread.

    Every thread that touches the device must call it, or it would open a context on GPU 0.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, and a decode step has a new one


def limit_memory(device: torch.device, size: int) -> None:
    """Makes this process run out of memory rather than hold more than `size` bytes of tensors on the GPU."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / total), device)


def local_devices(settings: WorkerSettings, gpus: int) -> list[torch.device]:
    """The device of each local rank, on a machine with `gpus` GPUs. With too few, it names some that do not exist."""
    ranks = settings.local_ranks
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return [CPU] * ranks
    assigned = range(settings.first_gpu, settings.first_gpu + ranks)
    indexes = listed_gpus(settings.device) or [index % gpus if gpus >= ranks else index for index in assigned]
    return [torch.device("cuda", index) for index in indexes]


def pick_device(settings: WorkerSettings) -> torch.device:
    gpus = count_gpus()
    devices = local_devices(settings, gpus)
    if any(device.type == "cuda" and device.index >= gpus for device in devices):
        problem = f"device: this worker needs {', '.join(map(str, devices))}, and torch finds {gpus} CUDA devices"
        raise unusable(f"{problem}: {cause}" if (cause := why_no_gpu()) else problem)
    if settings.device == "auto" and settings.place.local_rank == 0 and (cause := why_no_gpu()):
        log.warning("this machine's GPUs cannot be used, so the worker runs on the CPU", cause=cause)
    return devices[settings.place.local_rank]


def pick_dtype(name: Dtype, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    return torch.bfloat16 if device.type == "cuda" or cpu_has_bfloat16() else torch.float32


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Emulating them is several times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class CoreShare:
    """Divides the cores among a launcher's busy workers, step by step.

    Workers that each spin a thread on every core slow one another several times over, and a fixed split leaves
    cores idle while one stage waits for the other. So they share a table, in which each has a byte: its busy threads.
    """

    def __init__(self, threads: int | None, table: tuple[int, int] | None, weights: int, followers: int) -> None:
        """`followers` are the ranks that compute on this machine's cores beside this one, with as many threads."""
        self._fixed, self._followers = threads, followers
        self._all = torch.get_num_threads()
        self._useful = weights // _WEIGHTS_PER_THREAD
        descriptor, self._slot = table or (-1, 0)  # alone, it has a table of its own
        self._table = mmap.mmap(descriptor, 0 if table else 1)
        self._busy: dict[int, int] = {}  # each busy thread's last progress mark
        self._marks = count()
        self._lock = threading.Lock()

    def claim(self) -> None:
        """Marks the calling thread as busy, and sets its torch thread count to its share of the cores."""
        _busy_thread.set(threading.get_ident())
        with self._lock:
            self._busy[threading.get_ident()] = next(self._marks)
            self._table[self._slot] = len(self._busy) + self._followers
        threads = self._fixed or max(1, min(self._useful, self._all // sum(self._table[:])))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def release(self) -> None:
        with self._lock:
            self._busy.pop(threading.get_ident(), None)
            self._table[self._slot] = len(self._busy) + self._followers if self._busy else 0

    def mark_progress(self) -> None:
        """Tells the watchdog that this thread is making progress."""
        if (thread := _busy_thread.get()) in self._busy:
            self._busy[thread] = next(self._marks)

    def progress_marks(self) -> list[int]:
        """A number for each busy thread, which changes whenever that thread makes progress."""
        with self._lock:
            return list(self._busy.values())
