"""An encoder's outputs in the prompt cache. The key and the layout are part of the disk cache's format.

All of a text's outputs are stored as one matrix [rows, width], in the order of the model's `writes`. Each tensor gives
its last axis as rows, which zeros pad to the widest.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from baton_services.kv.encoder_cache import Entry
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import EncoderModel, KvShape, Tensors


@dataclass
class CacheLayout:
    """Presents an encoder's outputs as key/value state, by which the prompt cache sizes its blocks."""

    kv_shape: KvShape
    context_length: int
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, model: EncoderModel) -> "CacheLayout":
        width = max(spec.shape[-1] or 1 for spec in model.writes.values() if spec.shape)
        return cls(KvShape(1, 1, width, parts=1), model.context_length, model.device, model.dtype)


def key_of(ids: Sequence[int], inputs: Tensors, drop: int, salt: str, lora_identity: bytes) -> bytes:
    """A text's cache key. Texts with equal keys have equal outputs."""
    values = [inputs[name].tolist() for name in sorted(inputs)] or [[]]
    return hashlib.sha256(json.dumps([list(ids), *values, drop, salt, lora_identity.hex()]).encode()).digest()


class CachedOutputs:
    """The cache entry of one text's outputs."""

    def __init__(self, key: bytes, tokens: int, model: EncoderModel, cache: PromptCache | None) -> None:
        self._shapes = {
            name: [tokens if side is None else side for side in spec.shape] for name, spec in model.writes.items()
        }
        self._rows = [torch.Size(shape[:-1]).numel() for shape in self._shapes.values()]
        layout = CacheLayout.of(model)
        self._width = layout.kv_shape.head_dim
        self._entry = Entry(key, (sum(self._rows), self._width), layout, cache)

    def get(self) -> Tensors | None:
        matrix = self._entry.get()
        if matrix is None:
            return None
        parts = zip(self._shapes.items(), matrix.split(self._rows), strict=True)
        return {name: part[:, : shape[-1]].reshape(shape) for (name, shape), part in parts}

    def put(self, outputs: Tensors) -> None:
        parts = [outputs[name].reshape(-1, shape[-1]) for name, shape in self._shapes.items()]
        self._entry.put(torch.cat([F.pad(part, (0, self._width - part.shape[1])) for part in parts]))
