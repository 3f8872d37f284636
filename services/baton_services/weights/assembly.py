"""Fills a network from a single file or from quantized weights, one tensor at a time.

A quantized weight becomes a `QuantizedWeight` in an ordinary layer, so adapters and offloading see no difference.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from baton.config.single_files import infer_base, is_gguf
from baton.errors import BatonError, summary, unusable
from baton_services.backends.packing import release_freed_memory
from baton_services.backends.quantized import QuantizedWeight
from baton_services.weights import layouts
from baton_services.weights.build import BuildConfig
from baton_services.weights.files import OTHER_PARTS, is_spare, looks_quantized
from baton_services.weights.gguf_files import from_llama_cpp, read_gguf
from baton_services.weights.identity import combine, digest
from baton_services.weights.lazy import Lazy
from baton_services.weights.scaled import fills_its_range
from baton_services.weights.sources import Source, classes_of
from baton_services.weights.stored_tensors import FLOAT8, Stored, check_method, stored_tensors

_OF_BASE = "base:"  # before the names of the base model's own tensors


class Assembly:
    """Which stored tensors make each of a network's. Making one checks all names and shapes, and reads no weights."""

    def __init__(self, source: Source, network: Any, kept: str = "") -> None:
        """Only the submodule `kept` is filled."""
        self._source, self._network = source, network
        self._stored: dict[str, Stored] = {}
        self._tensors = self._convert(source)
        self._wanted: dict[str, Tensor] = network.state_dict(keep_vars=True)
        tied = defaultdict(list)
        for name, tensor in self._wanted.items():
            tied[id(tensor)].append(name)
        self._groups = [names for names in tied.values() if any(name.startswith(kept) for name in names)]
        self._borrow()
        self._check()

    def _convert(self, source: Source, mark: str = "") -> dict[str, Any]:
        architecture, stored, prefix = _open(source)
        self._stored |= {mark + name: own for name, own in stored.items()}
        tensors: dict[str, Any] = {name: Lazy.of(mark + name, own.shape) for name, own in stored.items()}
        try:
            if architecture and "token_embd.weight" in tensors and source.of_transformers:
                tensors = from_llama_cpp(tensors, architecture, self._network, source.title)
            elif source.file:
                tensors = layouts.from_original(tensors, self._network, prefix)
        except (LookupError, ValueError, RuntimeError, AttributeError) as error:
            raise self._misfit(f"its layout is not this network's ({summary(error)})") from error
        return layouts.as_in_memory(tensors, self._network)

    def _missing(self) -> list[str]:
        return [names[0] for names in self._groups if not any(name in self._tensors for name in names)]

    def _borrow(self) -> None:
        """A text encoder's file often lacks its vision tower or its head. Those then come from the base model."""
        missing, base = self._missing(), self._source.base
        if missing and base and base.name.startswith("text_encoder") and all(map(OTHER_PARTS.match, missing)):
            of_base = self._convert(base, _OF_BASE)
            self._tensors |= {name: of_base[name] for name in missing if name in of_base}

    def _check(self) -> None:
        if missing := self._missing():
            raise self._misfit(f"it has no tensor {_some(missing)}")
        for name in self._wanted.keys() & self._tensors.keys():
            found, shape = list(self._tensors[name].shape), list(self._wanted[name].shape)
            if [side for side in found if side != 1] != [side for side in shape if side != 1]:  # GGUF drops the ones
                raise self._misfit(f"{name} has the shape {found}, and config.json calls for {shape}")
        network = self._network
        placed = [own for name, own in self._tensors.items() if name in self._wanted or is_spare(name, network)]
        unknown = self._stored.keys() - frozenset().union(*(own.sources for own in placed))
        if left := [name for name in unknown if not (name.startswith(_OF_BASE) or layouts.is_unused(name, network))]:
            raise self._misfit(f"the network has no place for {_some(left)}")

    def _misfit(self, problem: str) -> BatonError:
        source, advice = self._source, ""
        if source.file and not source.of_transformers and source.name in layouts.DENOISERS:
            header = {name: ("", list(own.shape)) for name, own in self._stored.items()}
            if (base := infer_base(header)) and base != source.checkpoint.name:
                advice = f". It looks like a file for {base}"
        network = f"{source.name} ({type(self._network).__name__})".strip()
        model = (source.base or source).checkpoint.name
        return unusable(f"{source.title} does not fit the {network} of model {model!r}: {problem}{advice}")

    def _names(self) -> list[str]:
        return [name for names in self._groups for name in names if name in self._tensors]

    def _kept_small(self, name: str, build: BuildConfig) -> Stored | None:
        """The quantized tensor whose rows this weight is, if it can stay so. `--quantize` may redo plain float8."""
        tensor, layer = self._tensors[name], self._network.get_submodule(name.rpartition(".")[0])
        stored = self._stored[min(tensor.sources)]
        is_matrix = isinstance(layer, nn.Linear | nn.Embedding) and name.endswith(".weight")
        is_requantized = stored.format == FLOAT8 and build.quantize not in (None, "fp8")
        is_whole = tensor.is_rows and tensor.shape == self._wanted[name].shape
        return stored if stored.format and is_matrix and is_whole and not is_requantized else None

    def mark_sizes(self, build: BuildConfig) -> None:
        """Gives each parameter that will stay quantized its `stored_bytes`, for the memory estimate."""
        for name in self._names():
            if stored := self._kept_small(name, build):
                weight: Any = self._wanted[name]
                weight.stored_bytes = stored.nbytes * len(weight) // stored.shape[0]
                build.stored.add(stored.format)

    def fill(self, build: BuildConfig, finish: Callable[[Any, Tensor], Tensor]) -> dict[str, bytes]:
        """Returns the tensors' digests. `finish` takes a layer and a tensor for it, and returns what it is to hold."""
        read = lru_cache(maxsize=1)(lambda name: self._stored[name].read())  # a fused weight makes several in a row
        digests = {}
        groups = [(names, [name for name in names if name in self._tensors]) for names in self._groups]
        groups.sort(key=lambda group: min(self._tensors[group[1][0]].sources))
        for done, (names, present) in enumerate(groups, 1):
            made: dict[bytes, Tensor] = {}  # tied weights are one, unless the file gives them different values
            for name in (*present, *(name for name in names if name not in present)):
                path, _, attribute = name.rpartition(".")
                layer = self._network.get_submodule(path)
                if name in present:
                    tensor, digests[name] = self._compute(name, read, build)
                    if digests[name] not in made:
                        made[digests[name]] = self._like_wanted(name, finish(layer, tensor))
                setattr(layer, attribute, made[digests[name if name in present else present[0]]])
            build.progress(done / len(groups))
        read.cache_clear()
        release_freed_memory()
        return digests

    def _compute(self, name: str, read: Callable[[str], Tensor], build: BuildConfig) -> tuple[Tensor, bytes]:
        lazy, wanted, dtype = self._tensors[name], self._wanted[name], self._dtype_of(name, build.dtype)
        stored = self._kept_small(name, build)
        if stored and isinstance(whole := read(min(lazy.sources)), QuantizedWeight):
            if stored.format == FLOAT8 and not self._source.of_transformers and fills_its_range(whole.qdata):
                raise self._misfit(f"{name} fills the range of float8, and so has lost its scale")
            numbers = torch.arange(len(whole))
            rows = lazy.compute(lambda _: numbers[:, None])[:, 0]
            weight = whole if torch.equal(rows, numbers) else whole.rows(rows)
            build.stored.add(stored.format)
            identity = digest(weight.qdata if stored.format == FLOAT8 else weight)
            return type(weight)(weight.qdata, weight.scale, dtype, width=weight.shape[-1]), identity
        tensor = lazy.compute(lambda own: self._plain(own, read(own))).reshape(wanted.shape)
        if wanted.is_floating_point() and not tensor.is_floating_point():
            raise self._misfit(f"{name} is stored as {tensor.dtype}, and the network needs floats")
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes  # which would keep all of a fused weight alive
        dtype = dtype if wanted.is_floating_point() else wanted.dtype
        return tensor.to(dtype, copy=is_part).contiguous(), digest(tensor)

    def _plain(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, QuantizedWeight):
            return tensor
        return tensor.qdata if self._stored[name].format == FLOAT8 else tensor.widened(torch.float32)

    def _dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """Some layers overflow in float16, such as the last of each block in T5."""
        wide = list(getattr(self._network, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16 or (_has_wide_layers(self._source) and not self._source.file):
            wide += self._network._keep_in_fp32_modules or ()
        return torch.float32 if any(f".{part}." in f".{name}." for part in wide) else dtype

    def _like_wanted(self, name: str, tensor: Tensor) -> Tensor:
        return nn.Parameter(tensor, requires_grad=False) if isinstance(self._wanted[name], nn.Parameter) else tensor

    def identity(self) -> str:
        """A hash of the weights as they are stored. It reads them."""
        used = frozenset().union(*(self._tensors[name].sources for name in self._names()))
        return combine({name: digest(self._stored[name].read()) for name in used})


def assembly_for(source: Source, build_network: Callable[[], Any], kept: str = "") -> "tuple[Assembly, Any] | None":
    """Returns it with its network. None for a folder of ordinary floats, which takes the usual loaders."""
    is_special = bool(source.file or source.json("config.json").get("quantization_config"))
    if not (
        is_special or (source.find_weights() and (_has_wide_layers(source) or looks_quantized(source.shards().header)))
    ):
        return None
    network = build_network()
    try:
        return Assembly(source, network, kept), network
    except BatonError:
        # transformers merges some tensors as it loads, such as experts'. It can still widen a folder of plain float8.
        if is_special or not source.of_transformers or {own.format for own in _open(source)[1].values()} - {"", FLOAT8}:
            raise
        return None


def _has_wide_layers(source: Source) -> bool:
    """Whether diffusers keeps some of its layers in float32, as in Wan. Its own loader needs accelerate for that."""
    return not source.of_transformers and getattr(source.kind, "_keep_in_fp32_modules", None) is not None


def mark_sizes(source: Source, network: Any, build: BuildConfig, kept: str = "") -> None:
    """For the memory estimate, which works from the configuration alone if a folder's weights are not there."""
    is_special = source.base or source.json("config.json").get("quantization_config")
    with suppress(*() if is_special else (BatonError,)):
        if found := assembly_for(source, lambda: network, kept):
            found[0].mark_sizes(build)


def _open(source: Source) -> tuple[str, dict[str, Stored], str]:
    """Returns a GGUF file's architecture, the network's tensors, and the prefix that their names had."""
    architecture, shards = "", None
    stored: dict[str, Stored] = {}
    if is_gguf(source.file):
        architecture, stored = read_gguf(source.fetch())
    else:
        shards = source.shards()
    names = shards.header.keys() if shards else stored.keys()
    prefix = layouts.prefix_of(source.name, classes_of(source.checkpoint), names) if source.file else ""
    if prefix is None:
        raise unusable(f"{source.title} holds other networks, and no {source.name}")
    if prefix and (strays := layouts.strays(names)):
        raise unusable(f"{source.title}: Baton has no place for {_some(strays)}")
    own = [name for name in names if name.startswith(prefix)]
    if shards:
        quantization = {} if source.file else source.json("config.json").get("quantization_config") or {}
        check_method(quantization, source.title)
        stored = stored_tensors(shards, own, quantization)
    return architecture, {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}, prefix


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} (and {len(others)} more)" if others else first
