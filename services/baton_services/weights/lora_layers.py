"""Puts adapters on a model's layers and takes them off again, on every rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton_services.backends.lora import Factors, LoraStack, Update
from baton_services.backends.lora_variants import BiasedLora, Delta, Dora, Lokr
from baton_services.parallel.ranks import Ranks, on_all_ranks
from baton_services.weights.peft_files import Target

Reader = Callable[[str, Mapping[str, Target]], tuple[Mapping[str, Update], str]]  # returns the updates and their hash
_Part = tuple[str, str, list[Tensor]]  # a layer's name, the kind of its update and that one's tensors

_VARIANTS: dict[str, Any] = {kind.__name__: kind for kind in (BiasedLora, Dora, Lokr)}
_FACTORS = "factors"
_DORA_ROW_BYTES = 12  # it keeps three float32 sums for each row


@dataclass(frozen=True)
class HostAdapter:
    """An adapter that has been read and checked, in a form that can travel to the other ranks."""

    version: str
    parts: list[_Part]
    size: int  # the most bytes that it takes on one rank's device


class AdapterLayers:
    def __init__(self, read: Reader, targets: Mapping[str, Target], device: torch.device, ranks: Ranks) -> None:
        self._read, self._targets, self._device, self._ranks = read, targets, device, ranks
        self._stacks: dict[str, LoraStack] = {}

    def install(self, sources: Mapping[str, str], every_layer: bool) -> dict[str, str]:
        """Reads the adapters that stay for good, and returns their hashes. Every rank calls it, once.

        With `every_layer` the other layers get empty stacks, since attaching one later would outdate compiled code.
        """
        found: dict[str, tuple[dict[str, Factors], dict[str, Delta]]] = defaultdict(lambda: ({}, {}))
        versions = {}
        for name, source in sources.items():
            updates, versions[name] = self._read(source, self._targets)
            for layer, update in updates.items():
                if not self._targets[layer].attach:
                    continue
                factors, variants = found[layer]
                if isinstance(placed := self._place(layer, update), tuple):
                    factors[name] = placed
                else:
                    variants[name] = placed
        for layer, target in self._targets.items():
            if target.attach and (every_layer or layer in found):
                self._stacks[layer] = LoraStack(*found.pop(layer, ({}, {})))
                target.attach(self._stacks[layer])
        return versions

    def read(self, source: str) -> HostAdapter:
        """It leaves the model alone, so any thread may call it."""
        updates, version = self._read(source, self._targets)
        parts: list[_Part] = []
        size = 0
        for layer, update in updates.items():
            if isinstance(update, tuple):
                kind, tensors = _FACTORS, [factor.to(self._targets[layer].dtype) for factor in update]
            else:
                kind, tensors = type(update).__name__, list(vars(update).values())
            parts.append((layer, kind, tensors))
            size += sum(tensor.nbytes for tensor in tensors)
            if isinstance(update, Dora):
                size += len(update.magnitude) * _DORA_ROW_BYTES
        return HostAdapter(version, parts, size)

    def swap(self, leaving: list[str], key: str, adapter: HostAdapter) -> None:
        """Removes some adapters and adds one, which passes select by `key`. Call it on the leader's engine thread.

        Only the leader reads the file, so the ranks cannot have different versions.
        """
        try:
            self._ranks.call(AdapterLayers._swap, self, leaving, key, adapter.parts)
        except Exception:
            self._ranks.call(AdapterLayers._remove, self, [*leaving, key])
            raise

    @on_all_ranks
    def _swap(self, leaving: list[str], key: str, parts: list[_Part]) -> None:
        self._remove(leaving)
        for layer, kind, tensors in parts:
            if layer in self._stacks:  # or else another rank has it
                update = (tensors[0], tensors[1]) if kind == _FACTORS else _VARIANTS[kind](*tensors)
                self._stacks[layer].add(key, self._place(layer, update))

    @on_all_ranks
    def _remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            for stack in self._stacks.values():
                stack.remove(key)

    def _place(self, layer: str, update: Update) -> Factors | Delta:
        """Moves this rank's share of the update to the device."""
        target = self._targets[layer]
        if not isinstance(update, tuple):
            return update.bind(target.layer, self._device, target.dtype)
        down, up = update
        if shard := target.shard:
            down, up = (shard.take(down, 1), up) if shard.dim else (down, shard.take(up, 1))
        return down.to(self._device, target.dtype), up.to(self._device, target.dtype)
