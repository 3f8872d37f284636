"""Input pictures that a request's conditional row attends to: their checks, their memory and their latents."""

import hashlib
import math
from typing import Any, cast

from cachetools import LRUCache
from torch import Tensor

from baton.errors import invalid
from baton.rpc.tensors import from_message
from baton.v1 import tensor_pb2
from baton.v1.stage_pb2 import DitWork, References
from baton_services.models.interfaces import Condition, DitModel, Grid, TakesReferences, Tensors
from baton_services.transfer.tensors import from_raw

_FIELD = "references.images"
_CACHE_BYTES = 64 << 20  # on the host


def _grid(image: tensor_pb2.Tensor, model: DitModel) -> Grid:
    height, width, _ = image.shape
    return model.geometry.latent_shape(width, height)[1:]


def check_references(work: DitWork, model: Any) -> None:
    for image in work.references.images:
        if not isinstance(model, TakesReferences):
            raise invalid(_FIELD, "this model's transformer attends to no input picture")
        _check_image(image, cast(DitModel, model))


def _check_image(image: tensor_pb2.Tensor, model: DitModel) -> None:
    shape, unit = list(image.shape), model.geometry.size_multiple
    is_picture = image.dtype == tensor_pb2.DATA_TYPE_UINT8 and shape[2:] == [3]
    if not is_picture or any(side < unit or side % unit for side in shape[:2]):
        raise invalid(_FIELD, f"must be uint8 [height, width, 3] with sides that are multiples of {unit}, got {shape}")
    if model.image_tokens(_grid(image, model)) > model.max_image_tokens:
        raise invalid(_FIELD, f"the model cannot read a picture of {shape[1]}x{shape[0]}")


def reference_bytes(work: DitWork, model: Any) -> int:
    """The pictures' pixels and their key/value state. All of a request's images share them."""
    return sum(math.prod(image.shape) + model.reference_bytes(_grid(image, model)) for image in work.references.images)


class ReferenceEncoder:
    """Keeps the latents of recent pictures, so that the VAE encodes each once. Only the engine thread calls it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._recent: LRUCache[bytes, Tensor] = LRUCache(_CACHE_BYTES, getsizeof=lambda latents: latents.nbytes)

    def add_to(self, condition: Condition, tensors: Tensors, grid: Grid, references: References) -> Condition:
        latents = [self._latents(image, references.cache_salt) for image in references.images]
        return self._model.with_references(condition, tensors, grid, latents)

    def _latents(self, image: tensor_pb2.Tensor, salt: str) -> Tensor:
        raw = from_message(_FIELD, image)
        digest = hashlib.sha256(repr((salt, raw.shape)).encode())
        digest.update(raw.data.data)
        if (latents := self._recent.get(digest.digest())) is None:
            pixels = from_raw(raw).to(self._model.device).permute(2, 0, 1) / 127.5 - 1
            latents = self._model.encode_reference(pixels).cpu()
            if latents.nbytes <= self._recent.maxsize:
                self._recent[digest.digest()] = latents
        return latents.to(self._model.device)
