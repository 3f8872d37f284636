"""CUDA's rules for torch's operations."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests.support.dense_attention import dense_attention
from tests.support.simulated_cuda.placement import (
    CPU,
    backing,
    current,
    device_of,
    is_pinned,
    pin,
    place,
    real_device,
    resolve,
    tensors_in,
)
from tests.support.simulated_cuda.streams import Stream, host_waits

_METADATA = {"__get__", "__set__", "_parse_to", "device", "size", "dim", "stride", "numel", "untyped_storage"}
_MOVES = {"to", "cpu", "cuda", "type_as"}
_FROM_VALUES = {"tensor", "as_tensor", "new_tensor"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount", "unique", "equal"}
_USE_ONLY_A_SHAPE = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
_REFUSE_HOST_SCALARS = {"cat", "stack", "concat", "mm", "matmul", "linear", "index_select", "embedding"}
_AUTOCAST_NARROWS = {"conv2d", "conv3d", "linear", "matmul", "scaled_dot_product_attention"}
_AUTOCAST_WIDENS = {"group_norm", "layer_norm"}
_STAND_INS = {"paged_attention.default": dense_attention}  # Triton's interpreter is slow, and wrong in bfloat16
MISMATCH = "Expected all tensors to be on the same device"


class CudaRules(TorchFunctionMode):
    """torch turns a mode off inside its handler, so the calls in this module are plain CPU calls."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in _METADATA:
            return func(*args, **kwargs)
        pins = kwargs.pop("pin_memory", None)  # it needs a driver
        result = _apply(func, name, args, kwargs)
        if current.graph:
            current.graph.record(func, args, kwargs, result)
        return pin(result) if pins else result


def _apply(func, name, args, kwargs):
    if name in _MOVES and isinstance(args[0], Tensor):
        return _to(name, *args, **kwargs)
    tensors = tensors_in(*args, *kwargs.values())
    operands = [(tensor, device_of(tensor)) for tensor in tensors if not _is_causal_bias(tensor)]
    gpu = next((device for _, device in operands if device.type == "cuda"), None)
    target = gpu if kwargs.get("device") is None else resolve(kwargs["device"])
    if target is None or target.type != "cuda":
        return func(*args, **kwargs)
    if kwargs.get("generator") is not None and not getattr(kwargs["generator"], "is_simulated", False):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name == "as_tensor" and isinstance(args[0], Tensor):
        return _move(args[0], target, kwargs.get("dtype"))
    if name in _FROM_VALUES:
        return _move(func(*args, **kwargs | {"device": CPU}), target)
    if kwargs.get("device") is not None:
        return place(func(*args, **kwargs | {"device": CPU}), target)
    return _on_gpu(_STAND_INS.get(name, func), name, args, kwargs, operands, gpu)


def _is_causal_bias(mask):
    """It has no values and no device. Its name is compared because its module takes seconds to import."""
    return type(mask).__name__ == "CausalBias"


def _to(name, tensor, *args, copy=False, **kwargs):
    if name in ("cpu", "cuda") and not args:
        args = (kwargs.pop("device", None) or name,)
    elif args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = device_of(tensor) if device is None else resolve(device)
    options = {"memory_format": memory_format} if memory_format else {}  # torchao refuses even the default
    return _move(tensor, device, dtype, non_blocking, copy=copy, **options)


def _move(tensor, device, dtype=None, non_blocking=False, **options):
    source = device_of(tensor)
    moved = tensor.to(backing(device), dtype, **options)
    if source != device and "meta" not in (source.type, device.type):
        if not non_blocking:
            host_waits(f"a copy from {source} to {device}")
        _check_capturable(tensor)
        moved = moved.clone()  # a storage of its own, for a mark of its own
    return place(moved, device)


def _on_gpu(func, name, args, kwargs, operands, gpu):
    """An operation with at least one operand on a GPU."""
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {gpu} device type tensor to numpy")
    if name in ("__getitem__", "__setitem__"):
        _check_indexing(*args)
        return place(func(*args), device_of(args[0]))
    if name == "copy_":
        return _copy(*args, **kwargs)
    if name in _USE_ONLY_A_SHAPE:
        return place(func(*args, **kwargs), device_of(args[0]))
    if name in _READS:
        host_waits(name)
    for tensor, device in operands:
        is_host_scalar = device == CPU and tensor.ndim == 0 and name not in _REFUSE_HOST_SCALARS
        if device != gpu and device.type != "meta" and not is_host_scalar:
            raise RuntimeError(f"{MISMATCH}, but {name} found {gpu} and {device}")
    if current.autocast_dtype and name in _AUTOCAST_NARROWS:
        args, kwargs = _cast((args, kwargs), current.autocast_dtype)
    if current.autocast_dtype and name in _AUTOCAST_WIDENS:
        args, kwargs = _cast((args, kwargs), torch.float32)
    if name == "scaled_dot_product_attention":
        return place(_attention(func, *args, **kwargs), gpu)
    if name in ("conv2d", "conv3d") and args[0].itemsize == 2:
        return place(_narrow_convolution(func, args, kwargs), gpu)
    return place(func(*args, **kwargs), gpu)


def _check_indexing(tensor, index, value=None):
    device = device_of(tensor)
    indexes = [part for part in tensors_in(index) if part.ndim]
    for part in indexes:
        if device_of(part) not in (CPU, device):
            raise RuntimeError(f"indices should be either on cpu or on the same device as the tensor ({device})")
        if device_of(part) == CPU:
            host_waits("an index from the host")
        if part.dtype == torch.bool and value is None:
            host_waits("a selection by a mask")
    if isinstance(value, Tensor) and value.ndim and device_of(value) != device:
        if indexes:  # a slice takes values from any device, as `copy_` does
            raise RuntimeError(f"{MISMATCH}, but index_put_ found {device} and {device_of(value)}")
        host_waits("an assignment from another device")


def _copy(target, source, non_blocking=False):
    if isinstance(source, Tensor) and device_of(source) != device_of(target):
        if not non_blocking:
            host_waits("copy_")
        _check_capturable(source, target)
        if non_blocking and device_of(target) == CPU:
            return (current.stream or Stream()).download(target, source)
        if non_blocking and current.stream and not current.graph and target.dtype == torch.uint8:  # offloaded weights
            return current.stream.upload(target, source)
    return target.copy_(source)


def _check_capturable(*tensors):
    if current.graph and any(device_of(tensor) == CPU and not is_pinned(tensor) for tensor in tensors):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless it is pinned")


def _cast(values, dtype):
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)


def _attention(func, query, key, value, attn_mask=None, *args, **kwargs):
    if _is_causal_bias(attn_mask):
        attn_mask = attn_mask._materialize(real_device(query))
    elif attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")  # the CPU also takes float32
    return func(query, key, value, attn_mask, *args, **kwargs)


def _narrow_convolution(func, args, kwargs):
    """The CPU's 16-bit kernels are slow. Like cuDNN, this sums in float32 and rounds the result."""
    dtypes = {tensor.dtype for tensor in tensors_in(*args, *kwargs.values())}
    if len(dtypes) > 1:
        raise RuntimeError(f"Input type and weight type should be the same, but found {dtypes}")
    wide_args, wide_kwargs = _cast((args, kwargs), torch.float32)
    return func(*wide_args, **wide_kwargs).to(args[0].dtype)
