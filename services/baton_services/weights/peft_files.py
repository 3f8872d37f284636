"""Reads LoRA adapters in PEFT's format, and fits them to a model."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from baton.config.checkpoint import Checkpoint
from baton.errors import explain, unusable
from baton_services.backends.lora import Factors, LoraStack
from baton_services.backends.lora_variants import is_plain
from baton_services.weights.files import open_safetensors
from baton_services.weights.identity import adapter_version, combine, digest
from baton_services.weights.slices import Shard

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each changes what the factors mean. A variant that has tensors of its own is refused by their names.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Target:
    """A weight that adapters may update."""

    shape: tuple[int, int]  # out, in
    dtype: torch.dtype
    attach: Callable[[LoraStack], None] | None  # None when another rank has the weight
    shard: Shard | None = None
    layer: torch.nn.Module | None = None  # for DoRA, which reads the weight


def target_of(layer: Any, dtype: torch.dtype) -> Target:
    """The target for a linear layer or a convolution of a model that computes in `dtype`.

    A quantized layer's `weight` may be packed, in another shape and dtype than those that it stands for.
    """
    weight = layer.weight
    if isinstance(layer, torch.nn.Linear):
        shape = layer.out_features, layer.in_features
    else:
        shape = weight.shape[0], weight.shape[1:].numel()
    return Target(
        shape, weight.dtype if is_plain(weight) else dtype, partial(LoraStack.attach, layer=layer), layer=layer
    )


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    lora_alpha: float | None = 8  # None is the rank
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: Any = True
    # A LoKr's scale cannot be told from its tensors' shapes.
    alpha: float | None = None
    r: PositiveInt = 8
    rank_pattern: dict[str, PositiveInt] | None = None

    def scaling(self, layer: str, rank: int, stored_alpha: float | None = None) -> float:
        alpha = _for_layer(self.alpha_pattern, layer, self.lora_alpha) if stored_alpha is None else stored_alpha
        return (rank if alpha is None else alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def lokr_scaling(self, layer: str) -> float:
        if self.alpha is None:
            return 1
        return _for_layer(self.alpha_pattern, layer, self.alpha) / _for_layer(self.rank_pattern, layer, self.r)

    def refuse_variants(self, path: Path) -> None:
        if variant := next((key for key in _VARIANTS if getattr(self, key, None)), None):
            raise unusable(f"adapter {path} sets {variant}, which Baton does not serve")
        if str(self.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
            raise unusable(f"adapter {path} belongs to weights that {self.init_lora_weights} changed; convert it")


def _for_layer(patterns: Mapping[str, Any] | None, layer: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer)), default)


def read_adapter(source: str, targets: Mapping[str, Target]) -> tuple[dict[str, Factors], str]:
    """Returns an adapter's factors by layer, and its hash. `source` is a folder, a hub name or a file."""
    if (path := Path(os.path.expanduser(source))).is_file():
        config = _config_in(path)
    else:
        files = Checkpoint(source, "adapter", "adapter_config.json")
        config, path = files.parse("adapter_config.json", LoraConfig), files.file("adapter_model.safetensors")
    factors = fit_factors(read_safetensors(path)[0], config, targets, path)
    if not factors:
        raise unusable(f"{path} has no tensors")
    digests = {layer: layer.encode() + digest(down) + digest(up) for layer, (down, up) in factors.items()}
    return factors, adapter_version(combine(digests), (part for layer in sorted(factors) for part in factors[layer]))


def _config_in(path: Path) -> LoraConfig:
    """A lone file's settings. PEFT keeps no alpha among the tensors, so without them the strength would be a guess."""
    with open_safetensors(path) as file:
        described = (file.metadata() or {}).get("lora_adapter_metadata")
    if not described:
        raise unusable(f"{path} does not say its lora_alpha; give the folder that has PEFT's adapter_config.json")
    try:
        return LoraConfig.model_validate_json(described)
    except ValidationError as error:
        raise explain(path, error) from error


def read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns the file's tensors and its metadata."""
    with open_safetensors(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118


def fit_factors(
    tensors: Mapping[str, torch.Tensor], config: LoraConfig, targets: Mapping[str, Target], path: Path
) -> dict[str, Factors]:
    config.refuse_variants(path)
    if config.use_dora:
        raise unusable(f"adapter {path} sets use_dora; Baton serves DoRA only on models in diffusers' layout")
    pairs: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(key)) or match[1] not in targets:
            raise unusable(f"{path}: {key} is not a LoRA factor of a linear layer that Baton can adapt in this model")
        if not tensor.is_floating_point():
            raise unusable(f"{path}: {key} is stored as {tensor.dtype}, and must be floats")
        if match[2] in pairs[match[1]]:
            raise unusable(f"{path}: {key} is in the file twice, in two spellings")
        if not tensor.float().isfinite().all():
            raise unusable(f"{path}: {key} is not finite")
        pairs[match[1]][match[2]] = tensor.float()
    factors = {}
    for layer, pair in pairs.items():
        width_out, width_in = targets[layer].shape
        shapes = [list(pair[key].shape) for key in sorted(pair)]
        rank = shapes[0][0] if shapes[0] else 0
        if not rank or shapes != [[rank, width_in], [width_out, rank]]:
            raise unusable(f"{path}: {layer} takes factors [r, {width_in}] and [{width_out}, r], and has {shapes}")
        factors[layer] = pair["A"], (pair["B"].T * config.scaling(layer, rank)).contiguous()
    return factors
