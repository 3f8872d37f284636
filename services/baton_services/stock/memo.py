"""Remembers what a network made of recent pictures, so that a second edit of one does not encode it again."""

import copy
import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from cachetools import LRUCache
from torch import Tensor
from torch.utils import _pytree as pytree

from baton_services.stock.networks import bytes_of

_BYTES = 256 << 20

# All that a result depends on beside the call's arguments: the request's cache salt and its adapters.
scope: ContextVar[str | None] = ContextVar("memo_scope", default=None)


class Memo:
    def __init__(self) -> None:
        self.is_on = True
        self._entries = LRUCache[bytes, tuple[Any, int]](_BYTES, getsizeof=lambda entry: entry[1])

    def wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def remembering(*args: Any, **kwargs: Any) -> Any:
            key = _key([name, scope.get(), args, kwargs]) if self.is_on and scope.get() is not None else None
            if key is None:
                return function(*args, **kwargs)
            if key in self._entries:
                return copy.deepcopy(self._entries[key][0])  # a pipeline may change it in place
            result, copied = function(*args, **kwargs), dict[int, Any]()
            kept = copy.deepcopy(result, copied)
            size = sum(value.untyped_storage().nbytes() for value in copied.values() if isinstance(value, Tensor))
            if 0 < size <= _BYTES:
                self._entries[key] = kept, size
            return result

        return remembering


def _key(tree: Any) -> bytes | None:
    """None when an argument is no plain value. A generator, for one, would make the result random."""
    leaves, structure = pytree.tree_flatten(tree)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype} {leaf.shape}".encode())
            digest.update(bytes_of(leaf))
        elif isinstance(leaf, bool | int | float | str | None):
            digest.update(f"{leaf!r},".encode())
        else:
            return None
    return digest.digest()
