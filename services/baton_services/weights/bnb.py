"""bitsandbytes' weights in 4 bits."""

import logging
import math
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights.extras import import_extra

STATE = ".quant_state.bitsandbytes__"  # between a weight's name and "nf4" or "fp4"
PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_SMALLEST_BLOCK = 32


class Nf4Weight(QuantizedWeight):
    """`qdata` is uint8 [out, in / 2], and `scale` has each block's largest value."""

    kind = "nf4"

    def widened(self, dtype: torch.dtype) -> Tensor:
        block = self.shape[-1] // self.scale.shape[-1]
        packed, absmax = self.qdata.reshape(-1, 1), self.scale.flatten()
        return torch.ops.bitsandbytes.dequantize_4bit(packed, absmax, block, self.kind, self.shape, dtype)


class Fp4Weight(Nf4Weight):
    kind = "fp4"


def read_weight(name: str, parts: Iterable[str], read: Callable[[str], Tensor]) -> Tensor:
    """Scales that are themselves quantized are widened here, once, so that rows can be taken from the weight."""
    library = functional()
    state = library.QuantState.from_dict({part: read(part) for part in parts}, torch.device("cpu"))
    packed, absmax = read(name).view(torch.uint8), state.absmax
    rows, width = state.shape[0], state.shape[-1]
    block = math.gcd(width, state.blocksize)  # the file's blocks may run from one row into the next
    if block < _SMALLEST_BLOCK or len(state.shape) != 2:
        return library.dequantize_4bit(packed, state)
    if state.nested:
        absmax = library.dequantize_blockwise(absmax, state.state2) + state.offset
    scale = absmax.float().repeat_interleave(state.blocksize // block)[: rows * width // block]
    kind = Nf4Weight if state.quant_type == "nf4" else Fp4Weight
    return kind(packed.view(rows, -1), scale.view(rows, -1), torch.float32, width=width)


@cache
def functional() -> Any:
    """Imports `bitsandbytes.functional` with `kernels` hidden, through which it would fetch code from the hub."""
    if sys.modules.get("bitsandbytes") is None:  # the `baton` command blocks its import with None
        sys.modules.pop("bitsandbytes", None)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns that `kernels` is missing
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_extra("bitsandbytes", "a 4-bit checkpoint of bitsandbytes").functional
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
