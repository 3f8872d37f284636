"""Turns one stored layer's tensors into the update of a weight."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from baton.errors import BatonError, unusable
from baton_services.backends.lora import Update
from baton_services.backends.lora_variants import BiasedLora, Dora, Lokr
from baton_services.weights.lora_keys import StoredLayer
from baton_services.weights.peft_files import LoraConfig

_LORA_ROLES = ({"down", "up"}, {"down", "up", "bias"}, {"down", "up", "magnitude"})
_LOKR_ROLES = [{*left, *right} for left in (["w1"], ["w1_a", "w1_b"]) for right in (["w2"], ["w2_a", "w2_b"])]


@dataclass(frozen=True)
class StoredLora:
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], scaled
    bias: Tensor | None
    magnitude: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    @property
    def is_zero(self) -> bool:
        return self.bias is None and self.magnitude is None and not (self.down.any() and self.up.any())

    def take(self, rows: Tensor) -> Update:
        up = self.up[rows].T.contiguous()
        if self.bias is not None:
            return BiasedLora(self.down, up, self.bias[rows])
        if self.magnitude is not None:
            return Dora(self.down, up, self.magnitude[rows])
        return self.down, up


@dataclass(frozen=True)
class StoredLokr:
    left: Tensor  # scaled
    right: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left) * len(self.right), self.left.shape[1] * self.right.shape[1]

    @property
    def is_zero(self) -> bool:
        return not (self.left.any() and self.right.any())

    def take(self, rows: Tensor) -> Update:
        return Lokr(self.left, self.right, rows)


def stored_update(layer: StoredLayer, config: LoraConfig, path: Path) -> StoredLora | StoredLokr:
    """Checks that the layer's tensors belong together, and works the alpha into them."""
    roles = layer.tensors.keys() - {"alpha"}
    if roles not in [*_LORA_ROLES, *_LOKR_ROLES] or (config.use_dora and "magnitude" not in roles):
        raise _misfit(layer, path)
    if "alpha" in layer.tensors and layer.tensors["alpha"].numel() != 1:
        raise _misfit(layer, path)
    update = _lora(layer, config, path) if "down" in roles else _lokr(layer, config, path)
    if not all(tensor.isfinite().all() for tensor in vars(update).values() if tensor is not None):
        raise unusable(f"{path}: the layer of {layer.key} is not finite")
    return update


def _lora(layer: StoredLayer, config: LoraConfig, path: Path) -> StoredLora:
    tensors = layer.tensors
    down, up, bias, magnitude = tensors["down"], tensors["up"], tensors.get("bias"), tensors.get("magnitude")
    if down.ndim == up.ndim == 4:  # of a convolution: [rank, in, *kernel] and [out, rank, 1, 1]
        down, up = down.flatten(1), up.flatten(1)
    if not _can_multiply(up, down) or any(own is not None and own.shape != up.shape[:1] for own in (bias, magnitude)):
        raise _misfit(layer, path)
    scaling = config.scaling(layer.name, len(down), float(tensors["alpha"]) if "alpha" in tensors else None)
    return StoredLora(down, up * scaling, None if bias is None else bias * scaling, magnitude)


def _lokr(layer: StoredLayer, config: LoraConfig, path: Path) -> StoredLokr:
    tensors, sides, rank = layer.tensors, [], None
    for side in ("w1", "w2"):
        if side in tensors and tensors[side].ndim == 2:
            sides.append(tensors[side])
        elif side not in tensors and _can_multiply(tensors[f"{side}_a"], tensors[f"{side}_b"]):
            sides.append(tensors[f"{side}_a"] @ tensors[f"{side}_b"])
            rank = len(tensors[f"{side}_b"])
        else:
            raise _misfit(layer, path)
    scaling = config.lokr_scaling(layer.name)
    if "alpha" in tensors and rank:  # in LyCORIS, two whole matrices are not scaled
        scaling = float(tensors["alpha"]) / rank
    return StoredLokr(sides[0] * scaling, sides[1])


def are_copies(one: Update, other: Update) -> bool:
    """Whether two LoRA updates are equal but for their alphas, which a trainer's second copy may lack."""
    if not (isinstance(one, tuple) and isinstance(other, tuple)):
        return False
    x = torch.randn(one[0].shape[1], generator=torch.Generator().manual_seed(0))
    first, second = (torch.nn.functional.normalize(down @ x @ up, dim=0) for down, up in (one, other))
    return bool((first - second).norm() < 0.02)


def _can_multiply(first: Tensor, second: Tensor) -> bool:
    return first.ndim == second.ndim == 2 and first.shape[1] == len(second) > 0


def _misfit(layer: StoredLayer, path: Path) -> BatonError:
    shapes = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in layer.tensors.items())
    return unusable(f"{path}: {layer.key} is not a LoRA factor with all its partners; its layer has {shapes}")
