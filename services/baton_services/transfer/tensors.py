"""Converts between torch tensors and the codec's `RawTensor`. A contiguous CPU tensor is never copied."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.rpc.tensors import RawTensor, output_responses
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
