"""Networks' results as bytes: a safetensors file, with JSON for the values around the tensors."""

import json
from typing import Any

import numpy as np
import PIL.Image
import safetensors.torch
import torch
from torch import Tensor

_STRUCTURE = "structure"  # the name of the tensor that holds the JSON


class Unrecordable(Exception):
    pass


def to_bytes(value: Any, device: torch.device, dtype: torch.dtype) -> bytes:
    """Tensors on `device` or in `dtype` come back on the reader's device and in its dtype."""
    tensors: dict[str, Tensor] = {}

    def stored(tensor: Tensor) -> str:
        tensors[name := str(len(tensors))] = tensor.to("cpu", copy=True).contiguous()
        return name

    def describe(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case Tensor(is_meta=True):  # only its shape matters
                return {"zeros": [list(value.shape), describe(value.dtype)]}
            case Tensor():
                return {"tensor": [stored(value), value.device.type == device.type, value.dtype == dtype]}
            case np.ndarray():
                return {"array": stored(torch.tensor(value))}
            case np.generic():
                return value.item()
            case PIL.Image.Image(mode="RGB" | "RGBA" | "L"):
                return {"picture": stored(torch.from_numpy(np.array(value)))}
            case torch.dtype():
                return {"dtype": None if value == dtype else str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": value.type == device.type}
            case list():
                return [describe(entry) for entry in value]
            case tuple() if type(value) in (tuple, torch.Size):
                return {"tuple": [describe(entry) for entry in value]}
            case dict() if type(value) is dict:
                return {"dict": [[describe(key), describe(entry)] for key, entry in value.items()]}
            case dict() if type(value) in _output_classes().values():
                return {"output": [_name_of(type(value)), describe(dict(value))]}
        raise Unrecordable(f"a network's result holds a {type(value).__name__}")

    structure = bytearray(json.dumps(describe(value)).encode())
    return safetensors.torch.save(tensors | {_STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)})


def from_bytes(data: bytes, device: torch.device, dtype: torch.dtype) -> Any:
    tensors = safetensors.torch.load(data)

    def build(described: dict[str, Any]) -> Any:
        [(kind, content)] = described.items()
        match kind:
            case "tensor":
                name, on_device, in_dtype = content
                return tensors[name].to(device if on_device else "cpu", dtype if in_dtype else None)
            case "zeros":
                return torch.zeros((), dtype=content[1], device=device).expand(content[0])
            case "output":
                return _output_classes()[content[0]](**content[1])
            case "array":
                return tensors[content].numpy()
            case "picture":
                return PIL.Image.fromarray(tensors[content].numpy())
            case "dtype":
                return dtype if content is None else getattr(torch, content)
            case "device":
                return device if content else torch.device("cpu")
        return {"tuple": tuple, "dict": dict}[kind](content)

    return json.loads(tensors[_STRUCTURE].numpy().tobytes(), object_hook=build)


def _output_classes() -> dict[str, type]:
    from diffusers.utils.outputs import BaseOutput  # slow to import, and only a stock pipeline's results have any

    return {_name_of(kind): kind for kind in BaseOutput.__subclasses__()}


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
