"""Converts between torch tensors and the codec's `RawTensor`. A contiguous CPU tensor is never copied."""

from collections.abc import Iterator

import PIL.Image
import torch
from torch import Tensor

from baton.errors import invalid
from baton.rpc.tensors import RawTensor, from_message, output_responses
from baton.v1 import tensor_pb2
from baton.v1.stage_pb2 import RunResponse


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_raw(tensor: Tensor) -> RawTensor:
    flat = tensor.detach().contiguous().cpu().as_strided((tensor.numel(),), (1,))  # one element may have any stride
    return RawTensor(dtype_name(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy())


def output_messages(name: str, tensor: Tensor) -> Iterator[RunResponse]:
    return output_responses(RunResponse, name, to_raw(tensor.float()))


def from_raw(raw: RawTensor) -> Tensor:
    dtype = getattr(torch, raw.dtype)
    if not len(raw.data):
        return torch.empty(raw.shape, dtype=dtype)
    return torch.from_numpy(raw.data).view(dtype).view(raw.shape)


def picture_of(field: str, message: tensor_pb2.Tensor) -> PIL.Image.Image:
    raw = from_message(field, message)
    if raw.dtype != "uint8" or len(raw.shape) < 2 or raw.shape[2:] not in ((), (3,)) or 0 in raw.shape:
        raise invalid(field, f"must be uint8 [height, width] or [height, width, 3], got {raw.dtype} {list(raw.shape)}")
    return PIL.Image.fromarray(raw.to_array())
