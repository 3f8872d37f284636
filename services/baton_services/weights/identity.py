"""Hashes that identify weights. They are the same for any dtype and any number of ranks.

The disk cache's keys and calibration files depend on them.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import BatonError, unusable
from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights.slices import Shard

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor.detach()).view(_INTEGERS[tensor.itemsize]).flatten(1)


def digest(tensor: Tensor) -> bytes:
    """A hash that changes with any one value and with the order of the rows. It reads the tensor only once."""
    if isinstance(tensor, QuantizedWeight):
        return hashlib.sha256(digest(tensor.qdata) + digest(tensor.scale)).digest()
    rows = _rows(tensor)
    return hashlib.sha256((rows if len(rows) == 1 else rows.sum(1, dtype=rows.dtype)).cpu().numpy().tobytes()).digest()


def combine(digests: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()[:16]


def adapter_version(identity: str, tensors: Iterable[Tensor]) -> str:
    """Joins an adapter's identity, which the cache's keys have, to a hash of all its bytes.

    `digest` sums a row's bits, so it cannot tell a factor from its negative.
    """
    exact = hashlib.sha256()
    for tensor in tensors:
        exact.update(_rows(tensor.contiguous()).numpy().data)
    return f"{identity}-{exact.hexdigest()[:16]}"


def partial_digest(tensor: Tensor, shard: Shard | None) -> Any:
    """Summarizes this rank's shard of a weight as JSON, for `merge_digests`."""
    if shard is None:
        return digest(tensor).hex()
    rows = _rows(tensor)
    runs = [[run.start, run.stop] for run in shard.runs]
    return [tensor.itemsize, shard.shape[0], None if shard.dim else runs, rows.sum(1, dtype=rows.dtype).tolist()]


def merge_digests(partials: Sequence[dict[str, Any]], shards: int | None = None) -> dict[str, bytes]:
    """Returns each whole weight's `digest`, from each rank's `partial_digest`s by name.

    This works because the sums of a row's parts add up to the row's sum. Ranks after the first `shards` hold copies.
    """
    shards = shards or len(partials)
    for rank, own in enumerate(partials):
        for name in own.keys() & partials[rank % shards].keys():
            if own[name] != partials[rank % shards][name]:
                raise _different(name)
    partials = partials[:shards]
    digests = {}
    for name in set().union(*partials):
        parts = [own[name] for own in partials if name in own]
        if isinstance(parts[0], str):
            if len(set(parts)) > 1:
                raise _different(name)
            digests[name] = bytes.fromhex(parts[0])
            continue
        total = np.zeros(parts[0][1], f"i{parts[0][0]}")
        for _, _, runs, sums in parts:
            if runs is None:
                total += np.array(sums, total.dtype)
            else:
                total[np.concatenate([np.arange(*run) for run in runs])] = sums
        digests[name] = hashlib.sha256(total.tobytes()).digest()
    return digests


def _different(name: str) -> BatonError:
    return unusable(f"the ranks have read different values of {name}; give them all the same checkpoint")
