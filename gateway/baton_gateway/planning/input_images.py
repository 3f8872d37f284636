"""Preprocesses a request's images for a model. Recent ones are cached, so that none is decoded or sent twice."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import numpy as np
from cachetools import LRUCache
from PIL import Image

from baton.config.limits import MAX_REQUEST_PIXELS
from baton.errors import BatonError, invalid
from baton.rpc.tensors import RawTensor
from baton.v1.gateway_pb2 import InputImage
from baton_gateway.planning.image_files import count_pixels, decode

_CACHE_BYTES = 256 << 20
_ENTRY_BYTES = 2048
_Key = tuple[str, str | bytes]  # the salt, and a uuid or a file's hash


@dataclass(frozen=True)
class Picture:
    views: list[RawTensor]  # each uint8 [height, width, 3]
    identity: bytes  # a hash of the views, so a uuid that is used again never confuses two pictures
    size: tuple[int, int]  # the width and height that it came with

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + sum(len(view.data) for view in self.views)


class InputImages:
    """An LRU cache of preprocessed images, by file hash and by uuid. It is thread-safe."""

    def __init__(self, views_of: Callable[[Image.Image], list[Image.Image]]) -> None:
        self._views_of = views_of
        self._cache: LRUCache[_Key, Picture] = LRUCache(_CACHE_BYTES, getsizeof=lambda picture: picture.nbytes)
        self._lock = threading.Lock()  # guards reads too, since they reorder the cache

    def get_all(self, images: dict[str, InputImage], salt: str) -> dict[str, Picture]:
        """Returns the pictures by field name. No image is decoded unless all their headers pass the limits."""
        if (pixels := count_pixels(images)) > MAX_REQUEST_PIXELS:
            raise invalid("images", f"have {pixels} pixels together; the limit is {MAX_REQUEST_PIXELS}")
        return {field: self.get(field, image, salt) for field, image in images.items()}

    def get(self, field: str, image: InputImage, salt: str) -> Picture:
        keys: list[_Key] = [(salt, image.uuid)] if image.uuid else []
        if data := image.data:
            keys.insert(0, (salt, hashlib.sha256(data).digest()))
        if not keys:
            raise invalid(field, "is empty")
        with self._lock:
            picture = self._cache.get(keys[0])
        if picture is None and not data:
            message = f"{field}: the gateway has no picture with the uuid {image.uuid[:80]!r}; send its data"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message, field)
        picture = picture or self._prepare(decode(field, data))
        for key in keys:
            self._store(key, picture)
        return picture

    def _prepare(self, decoded: Image.Image) -> Picture:
        views = [RawTensor.of(np.asarray(view)) for view in self._views_of(decoded)]
        identity = hashlib.sha256(f"image {[view.shape for view in views]}".encode())
        for view in views:
            identity.update(view.data.data)
        return Picture(views, identity.digest(), decoded.size)

    def _store(self, key: _Key, picture: Picture) -> None:
        with self._lock:
            self._cache.pop(key, None)  # a reused uuid must not keep its old picture, even if the new one is too large
            if picture.nbytes <= self._cache.maxsize:
                self._cache[key] = picture
