"""The tensors of a GGUF file. The gguf package reads its header, and diffusers' functions widen its blocks."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import summary, unusable
from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights.extras import import_extra
from baton_services.weights.stored_tensors import Stored

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# llama.cpp changes the values of other architectures' tensors, such as Gemma's norms, as it converts them.
_TEXT_ARCHITECTURES = ("t5", "t5encoder", "llama", "qwen2", "qwen2vl", "qwen3", "qwen3vl")


class GgufWeight(QuantizedWeight):
    """`qdata` is uint8 [out, bytes]. Its blocks hold their own scales, so `scale` is empty."""

    widen_blocks: Any  # uint8 [blocks, bytes] to [blocks, values]
    block_bytes: int

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.widen_blocks(self.qdata.reshape(-1, self.block_bytes)).reshape(self.shape).to(dtype)


@cache
def _weight_class(kind: Any) -> Any:
    from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

    if kind not in dequantize_functions:
        return None
    values, size = GGML_QUANT_SIZES[kind]

    def widen_blocks(blocks: Tensor) -> Tensor:
        return dequantize_functions[kind](blocks, values, size)

    members = {"widen_blocks": staticmethod(widen_blocks), "block_bytes": size, "__module__": __name__}
    return type(f"Gguf{kind.name}", (GgufWeight,), members)


def read_gguf(path: Path) -> tuple[str, dict[str, Stored]]:
    """Returns the file's architecture and its tensors."""
    return _read_gguf(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)  # the reader takes seconds over a vocabulary, and planning and loading both ask
def _read_gguf(path: Path, changed: int) -> tuple[str, dict[str, Stored]]:
    gguf = import_extra("gguf", str(path))
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, LookupError, OSError) as error:
        raise unusable(f"{path} is truncated or damaged: {summary(error)}") from error
    found = {}
    for tensor in reader.tensors:
        kind, size = tensor.tensor_type, int(tensor.n_bytes)
        if kind.name not in _FLOATS and not _weight_class(kind):
            raise unusable(f"{path}: {tensor.name} is stored as {kind.name}, which diffusers cannot widen")
        reshaped = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")  # to fit the blocks' width
        shape = tuple(map(int, reshaped.contents() if reshaped else reversed(tensor.shape)))
        read = partial(_read_tensor, path, int(tensor.data_offset), size, kind, shape)
        found[tensor.name] = Stored(shape, read) if kind.name in _FLOATS else Stored(shape, read, "gguf", size)
    architecture = reader.get_field("general.architecture")
    return architecture.contents() if architecture else "", found


def _read_tensor(path: Path, offset: int, size: int, kind: Any, shape: tuple[int, ...]) -> Tensor:
    """The reader's own arrays are mapped from the file, and would count as resident memory beside their copies."""
    data = torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset))
    if kind.name in _FLOATS:
        return data.view(_FLOATS[kind.name]).view(shape)
    weight_class = _weight_class(kind)
    rows = shape[0] if len(shape) == 2 and size % (shape[0] * weight_class.block_bytes) == 0 else 1
    weight = weight_class(data.view(rows, -1), torch.empty(rows, 0), torch.float32, width=math.prod(shape) // rows)
    return weight if weight.shape == shape else weight.widened(torch.float32).view(shape)


def from_llama_cpp(tensors: Mapping[str, Tensor], architecture: str, network: Any, title: str) -> dict[str, Tensor]:
    """Gives the tensors of a text model the names that they have in `network`."""
    gguf = import_extra("gguf", title)
    if architecture not in _TEXT_ARCHITECTURES:
        raise unusable(f"{title} has the architecture {architecture}; Baton reads {', '.join(_TEXT_ARCHITECTURES)}")
    config = network.config.get_text_config()
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    names: dict[str, str] = {}
    for name in network.state_dict():
        plain = name.replace("language_model.", "")
        for spelling in (f"model.{plain}", plain):
            if theirs := table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                names.setdefault(theirs, name)
    renamed = {}
    for name, tensor in tensors.items():
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):  # its RoPE pairs neighbours
            heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
            tensor = tensor[torch.arange(len(tensor)).view(heads, -1, 2).mT.flatten()]
        renamed[names.get(name, "lm_head.weight" if name == "output.weight" else name)] = tensor
    return renamed
