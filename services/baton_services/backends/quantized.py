"""A weight that stays in few bits, with its scales. Each product widens it."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """Stands for `qdata * scale` in `F.linear`. It reports the model's dtype, which layers and adapters read."""

    qdata: Tensor  # int8 or float8 [..., out, in]
    scale: Tensor  # float32 [..., out, groups]; a row's groups of columns are equally wide
    native: bool  # its products are in the dtype of `qdata`

    @staticmethod
    def __new__(
        cls: Any, qdata: Tensor, scale: Tensor, dtype: torch.dtype, native: bool = False, width: int | None = None
    ) -> Any:
        """`width` is the number of columns, if that is not the one of `qdata`."""
        shape = *qdata.shape[:-1], width or qdata.shape[-1]
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=qdata.device)

    def __init__(
        self, qdata: Tensor, scale: Tensor, dtype: torch.dtype, native: bool = False, width: int | None = None
    ) -> None:
        self.qdata, self.scale, self.native = qdata, scale, native

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, native={self.native})"

    @staticmethod
    def widen(qdata: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Every dtype holds 8-bit values exactly, and the product is in float32, so it rounds once."""
        return qdata.to(dtype).unflatten(-1, (scale.shape[-1], -1)).mul_(scale[..., None]).flatten(-2)

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.widen(self.qdata, self.scale, dtype)[..., : self.shape[-1]]

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.widened(x.dtype), bias)

    def rows(self, index: Tensor) -> Self:
        return self._with(self.qdata[index], self.scale[index])

    def _with(self, qdata: Tensor, scale: Tensor, dtype: torch.dtype | None = None) -> Self:
        return type(self)(qdata, scale, dtype or self.dtype, self.native, self.shape[-1])

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["qdata", "scale"], (self.dtype, self.native, self.shape[-1])

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Self:
        return cls(parts["qdata"], parts["scale"], *context)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.linear:
            return _linear(*arguments, **(options or {}))
        if function is F.embedding:
            ids, table = arguments[:2]
            return table.rows(ids.flatten()).widened(table.dtype).unflatten(0, ids.shape)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any, options: Any) -> Any:  # type: ignore[override]
        (weight, *rest), options = arguments, options or {}
        if function is aten.detach.default or (function is aten.select.int and rest[0] == 0):
            with torch.inference_mode(weight.is_inference()):  # a view must be made in its base's mode
                return weight._with(function(weight.qdata, *rest), function(weight.scale, *rest))
        if function is aten.clone.default:
            return weight._with(weight.qdata.clone(), weight.scale.clone())
        if function.overloadpacket is aten.to:  # in inference mode, even a move that changes nothing comes here
            return function.decompose(*arguments, **options)
        if function is aten._to_copy.default:
            move = {"device": options.get("device"), "non_blocking": options.get("non_blocking", False), "copy": True}
            return weight._with(weight.qdata.to(**move), weight.scale.to(**move), options.get("dtype"))
        if function is aten._has_compatible_shallow_copy_type.default:  # `Module.to` asks
            return False
        raise NotImplementedError(f"a quantized weight does not support {function}")


def _linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    return weight.linear(input, bias)
