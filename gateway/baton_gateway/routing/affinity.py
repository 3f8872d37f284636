"""Tracks which replica has seen the start of a prompt.

It is a guess from this gateway's own routing, so it affects only the choice of a replica.
"""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from baton.v1.stage_pb2 import Prompt

_BLOCK = 16  # tokens, as in the prompt cache
_MAX_BLOCKS = 2048
_CACHE_BLOCKS = 32_768


@dataclass(frozen=True)
class Prefix:
    tokens: int
    keys: list[bytes]  # for each whole block, a hash of all up to its end

    @classmethod
    def of(cls, prompt: Prompt, adapters: dict[str, float]) -> "Prefix":
        ids = np.array(prompt.ids[: _BLOCK * _MAX_BLOCKS], np.int32)
        keys = []
        running = hashlib.blake2b(repr((prompt.cache_salt, sorted(adapters.items()))).encode(), digest_size=8)
        features = list(prompt.features)
        for stop in range(_BLOCK, len(ids) + 1, _BLOCK):
            while features and features[0].start < stop:
                running.update(features.pop(0).identity)
            running.update(ids[stop - _BLOCK : stop].data)
            keys.append(running.digest())
        return cls(len(ids), keys)

    def tie_breaker(self, address: str) -> bytes:
        """Hashes the first block with a replica's address, so that all gateways send a new prefix to one replica."""
        return hashlib.blake2b(self.keys[0] + address.encode(), digest_size=8).digest()


class Prefixes:
    """The prompt blocks that were most recently sent to one replica."""

    def __init__(self) -> None:
        self._keys: LRUCache[bytes, None] = LRUCache(_CACHE_BLOCKS)

    def missing(self, prefix: Prefix) -> int:
        """Returns how many of the prefix's tokens the replica would have to compute."""
        cached_blocks = bisect_left(prefix.keys, True, key=lambda key: key not in self._keys)  # the first unknown one
        return prefix.tokens - _BLOCK * cached_blocks

    def add(self, prefix: Prefix) -> None:
        for key in reversed(prefix.keys):  # so a block is never forgotten before those that follow it
            self._keys[key] = None
