"""Puts the simulated devices into torch."""

import sys
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from tests.support.simulated_cuda.graphs import Graph, capturing
from tests.support.simulated_cuda.operations import CudaRules
from tests.support.simulated_cuda.placement import (
    backing,
    current,
    device_of,
    real_device,
    resolve,
    tensors_in,
    unchecked,
    usage,
)
from tests.support.simulated_cuda.streams import Stream, on_stream, set_sync_debug_mode

_GPUS = 2
_MEMORY_BYTES = 1 << 30
_PROPERTIES = SimpleNamespace(
    name="simulated",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=_MEMORY_BYTES,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def install():
    """Call it before Baton is imported."""
    _patch_tensors()
    _patch_cuda_module()
    _patch_generators()
    _patch_autocast()
    _patch_nccl()
    _apply_rules_in_every_thread()


def _patch_tensors():
    def device(tensor):
        if torch._C._is_torch_function_mode_enabled():
            return device_of(tensor)
        return real_device(tensor)  # inside an operation that has been checked

    make_wrapper = Tensor._make_wrapper_subclass

    def make_backed_wrapper(*args, device=None, **kwargs):
        if device is not None:
            device = backing(torch.device(device))
        return make_wrapper(*args, device=device, **kwargs)

    Tensor.device = property(device)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.record_stream = lambda tensor, stream: None
    Tensor._make_wrapper_subclass = staticmethod(make_backed_wrapper)  # torchao makes its tensors with it


def _patch_cuda_module():
    def set_device(device):
        current.device_index = resolve(device).index

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: _GPUS,
        "set_device": set_device,
        "current_stream": Stream,
        "stream": on_stream,
        "synchronize": lambda device=None: None,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0),
        "set_per_process_memory_fraction": lambda fraction, device: setattr(usage, "limit", fraction * _MEMORY_BYTES),
        "memory_allocated": lambda device=None: usage.held,
        "max_memory_allocated": lambda device=None: usage.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(usage, "peak", usage.held),
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (_MEMORY_BYTES, _MEMORY_BYTES),
        "set_sync_debug_mode": set_sync_debug_mode,
        "graph_pool_handle": lambda: None,
        "graph": capturing,
    }
    for name, simulated in functions.items():
        setattr(torch.cuda, name, _only_for_baton(simulated, getattr(torch.cuda, name)))
    torch.cuda.Stream.__new__ = lambda cls, device=None: Stream(device)
    torch.cuda.CUDAGraph.__new__ = lambda cls: Graph()
    torch.cuda.get_device_properties = lambda device=None: _PROPERTIES  # transformers' experts ask, too


def _only_for_baton(simulated, real):
    """A library that heard of a GPU would look for its driver."""

    def choose(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        function = simulated if caller.startswith(("baton", "tests.")) else real
        return function(*args, **kwargs)

    return choose


def _patch_generators():
    real = torch.Generator

    class AnyGenerator(type(real)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    class Generator(real, metaclass=AnyGenerator):
        def __new__(cls, device="cpu"):
            if torch.device(device).type != "cuda":
                return real(device)
            generator = real.__new__(cls)
            generator.is_simulated = True
            return generator

    torch.Generator = Generator


def _patch_autocast():
    class Autocast(torch.autocast):
        def __init__(self, device_type, dtype=None, enabled=True, **kwargs):
            self._on_gpu = device_type == "cuda"
            self._dtype = (dtype or torch.float16) if enabled else None
            if not self._on_gpu:
                super().__init__(device_type, dtype, enabled, **kwargs)

        def __enter__(self):
            if not self._on_gpu:
                return super().__enter__()
            self._before = current.autocast_dtype
            current.autocast_dtype = self._dtype
            return self

        def __exit__(self, *error):
            if not self._on_gpu:
                return super().__exit__(*error)
            current.autocast_dtype = self._before
            return False

    torch.autocast = Autocast


def _patch_nccl():
    init_process_group = dist.init_process_group

    def init_over_gloo(backend, *args, device_id=None, **kwargs):
        if backend == "nccl":
            for name in ("all_reduce", "all_to_all_single", "broadcast", "gather", "reduce", "scatter"):
                setattr(dist, name, _with_nccl_rules(getattr(dist, name)))
        return init_process_group("gloo", *args, **kwargs)

    dist.init_process_group = init_over_gloo


def _with_nccl_rules(collective):
    def checked(*args, **kwargs):
        # Baton passes its gloo groups by position, and its NCCL groups by name.
        if not any(isinstance(value, dist.ProcessGroup) for value in args):
            for tensor in tensors_in(*args, *kwargs.values()):
                if not (tensor.is_cuda and tensor.is_contiguous()):
                    raise ValueError(f"NCCL's {collective.__name__} takes only contiguous CUDA tensors")
        if current.graph:
            return current.graph.record(checked, args, kwargs)
        with unchecked():
            return collective(*args, **kwargs)

    return checked


def _apply_rules_in_every_thread():
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_rules(thread):
        with CudaRules():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_with_rules
    CudaRules().__enter__()
