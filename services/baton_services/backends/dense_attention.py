"""Attention in which every query sees every key, as in a denoise step."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.backends.checked import Backends

# (queries [rows, heads, tokens, d], keys, values [rows, kv heads, length, d]) -> like the queries
DenseAttention = Callable[[Tensor, Tensor, Tensor], Tensor]

_CUDNN_TOKENS = 1024  # cuDNN makes a plan for each new length, which pays only for a picture of about this size or more


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """On a GPU, torch takes its flash kernel for this."""
    return F.scaled_dot_product_attention(queries, keys, values, enable_gqa=queries.shape[1] != keys.shape[1])


def _cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Calls the kernel by name. torch's own switch is for the whole process, and prefills must not use it."""
    if queries.shape[2] < _CUDNN_TOKENS:
        return plain_attention(queries, keys, values)
    # The kernel's plan is made for these strides.
    queries, keys, values = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (queries, keys, values))
    return torch.ops.aten._scaled_dot_product_cudnn_attention(queries, keys, values, None, False)[0]


def choose_dense_attention(
    backends: Backends, heads: int, kv_heads: int, d: int, device: torch.device, dtype: torch.dtype
) -> DenseAttention:
    """cuDNN's kernel from Hopper on, where it uses instructions that torch's flash kernel does not."""
    fast: dict[str, DenseAttention] = {}
    if device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] >= 9:
        fast["cudnn"] = _cudnn_attention

    def trial(attention: DenseAttention) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        shapes = [(_CUDNN_TOKENS + 1, heads), *[(_CUDNN_TOKENS + 38, kv_heads)] * 2]
        qkv = (torch.randn(1, *shape, d, generator=generator).to(device, dtype).transpose(1, 2) for shape in shapes)
        return attention(*qkv)

    return backends.choose("dense attention", trial, plain_attention, fast)
