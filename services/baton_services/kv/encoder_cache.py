"""Encoded images in the prompt cache. They are cut into pieces of a block's size, so they count towards its ceiling."""

import hashlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.kv.features import Placed
from baton_services.kv.row import BLOCK, Row
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import SequenceModel


def embeddings_of(row: Row, placed: Placed, model: SequenceModel, cache: PromptCache | None) -> Tensor:
    """[tokens, width]."""
    feature, kv = placed.feature, model.kv_shape
    if feature.embeddings is not None:
        return feature.embeddings
    shape, size = (kv.layers, 2, BLOCK, kv.heads, kv.head_dim), feature.length * model.width
    count = math.ceil(size / math.prod(shape))
    keys = [hashlib.sha256(b"encoded %d " % piece + row.root + feature.identity).digest() for piece in range(count)]
    found = [piece for key in keys if cache and (piece := cache.get(key)) is not None]
    if len(found) == count:
        encoded = torch.stack(found).flatten()[:size].view(feature.length, -1).to(model.device)
    else:
        ids = torch.tensor(row.ids[placed.start : placed.stop], device=model.device)
        encoded = model.encode_image(ids, feature.views)
        if cache and count <= cache.capacity:
            pieces = F.pad(encoded.flatten(), (0, count * math.prod(shape) - size)).view(count, *shape)
            for key, piece in zip(keys, pieces, strict=True):
                cache.put(key, piece)
    feature.embeddings = encoded
    return encoded
