"""Encoder outputs in the prompt cache. They are split into block-sized pieces, which count as blocks."""

import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.kv.features import Feature, Placeholder
from baton_services.kv.row import BLOCK_SIZE, Row
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import SequenceModel, Stateful

# The cache has the model's dtype, and bfloat16 is exact only up to 256. So a token id is stored as its three bytes.
_BYTE_VALUES = (1, 1 << 8, 1 << 16)


class Entry:
    """The cache entry of one tensor."""

    def __init__(self, name: bytes, shape: tuple[int, ...], model: Stateful, cache: PromptCache | None) -> None:
        self._shape = shape
        self._cache = cache
        kv = model.kv_shape
        self._piece = (kv.layers, kv.parts, BLOCK_SIZE, kv.heads, kv.head_dim)
        count = math.ceil(math.prod(shape) / math.prod(self._piece))
        self._keys = [hashlib.sha256(b"encoded %d " % piece + name).digest() for piece in range(count)]

    def get(self) -> Tensor | None:
        found = [piece for key in self._keys if self._cache and (piece := self._cache.get(key)) is not None]
        if len(found) < len(self._keys):
            return None
        return torch.stack(found).flatten()[: math.prod(self._shape)].view(self._shape)

    def put(self, encoded: Tensor) -> None:
        if self._cache and (count := len(self._keys)) <= self._cache.capacity:
            pieces = F.pad(encoded.flatten(), (0, count * math.prod(self._piece) - encoded.numel())).cpu()
            for key, piece in zip(self._keys, pieces.view(count, *self._piece), strict=True):
                self._cache.put(key, piece)


def embeddings_of(row: Row, placeholder: Placeholder, model: SequenceModel, cache: PromptCache | None) -> Tensor:
    """Returns the feature's embeddings [tokens, width]. An image is encoded unless the cache has it."""
    feature = placeholder.feature
    if feature.embeddings is None and feature.tokenizer:
        feature.embeddings = feature.tokenizer.embed(token_ids_of(row, feature, model, cache))
    if feature.embeddings is None:
        entry = Entry(row.root + feature.identity, (feature.length, model.width), model, cache)
        if (encoded := entry.get()) is None:
            ids = torch.tensor(row.ids[placeholder.start : placeholder.stop], device=model.device)
            encoded = model.encode_image(ids, feature.views)
            entry.put(encoded)
        feature.embeddings = encoded.to(model.device)
    return feature.embeddings


def token_ids_of(row: Row, feature: Feature, model: SequenceModel, cache: PromptCache | None) -> Tensor:
    """Returns the ids [tokens] of an image that has a tokenizer, which runs unless the cache has them."""
    assert feature.tokenizer
    if feature.token_ids is None:
        byte_values = torch.tensor(_BYTE_VALUES)
        entry = Entry(row.root + feature.identity, (feature.length, len(byte_values)), model, cache)
        if (stored := entry.get()) is None:
            ids = feature.tokenizer.tokenize(feature.views)
            stored = (ids[:, None] // byte_values % 256).to(model.dtype)
            entry.put(stored)
        feature.token_ids = (stored.long() * byte_values).sum(1)
    return feature.token_ids
