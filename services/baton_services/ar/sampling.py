"""Picking a token. The pick depends on the logits, the seed and the position, and on nothing else."""

import hashlib
import struct

import torch
from torch import Tensor

from baton.v1.stage_pb2 import Sampling


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1)."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, settings: Sampling, position: int) -> int:
    """logits: [vocabulary], with -inf for the tokens that may not be picked."""
    if settings.temperature == 0:
        return int(logits.argmax())
    best, ids = logits.topk(min(settings.top_k or len(logits), len(logits)))
    mass = ((best.double() - best[0]) / settings.temperature).exp().cumsum(0)
    kept = mass[torch.searchsorted(mass, settings.top_p * mass[-1])]
    return int(ids[torch.searchsorted(mass, _uniform(settings.seed, position) * kept)])
