"""LoRA files as diffusers loads them. One file serves all the stages, and each takes its own networks' part."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers.loaders
from pydantic import ValidationError

from baton.config.checkpoint import Checkpoint
from baton.errors import explain, summary, unusable
from baton_services.backends.lora import Factors
from baton_services.weights.identity import combine, digest
from baton_services.weights.peft_files import LoraConfig, Target, fit_factors, read_safetensors

_FILE = "pytorch_lora_weights.safetensors"


@dataclass(frozen=True)
class LoraFiles:
    """What a family's files may hold."""

    converter: str | None = None  # diffusers' class that knows other trainers' files
    networks: tuple[str, ...] = ("transformer",)  # of all the stages, as in their `adaptable`
    separate_alphas: bool = False  # the converter does not work the alphas into the factors


def read(source: str, targets: Mapping[str, Target], files: LoraFiles) -> tuple[dict[str, Factors], str]:
    path = _find(source)
    tensors, metadata = read_safetensors(path)
    described = metadata.get("lora_adapter_metadata", "{}")
    identity = combine(
        {key: key.encode() + digest(tensor) for key, tensor in tensors.items()} | {"": described.encode()}
    )
    try:
        tensors, settings = _converted(tensors, files), json.loads(described)
    except Exception as error:  # the converters raise many kinds
        raise unusable(f"{path} is no LoRA that diffusers loads for this model: {summary(error)}") from error
    known = tuple(f"{network}." for network in files.networks)
    strays = [key for key in tensors if not key.startswith(known)] if tensors else ["nothing"]
    if strays:
        raise unusable(f"{path}: {strays[0]} is for none of this model's networks: {', '.join(known)}")
    factors: dict[str, Factors] = {}
    for prefix in {name.partition(".")[0] + "." for name in targets}:
        own = {_as_in_peft(key): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        keys = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
        alphas = {key.removesuffix(".alpha"): float(own.pop(key)) for key in list(own) if key.endswith(".alpha")}
        try:
            config = LoraConfig.model_validate(
                {"lora_alpha": None, "alpha_pattern": alphas} | keys | {"peft_type": "LORA"}
            )
        except ValidationError as error:
            raise explain(path, error) from error
        factors |= fit_factors(own, config, targets, path)
    return factors, identity


def _as_in_peft(key: str) -> str:
    """Renames a key from diffusers' older spellings, which its converters still write, to PEFT's."""
    key = re.sub(r"\.to_(q|k|v|out)_lora\.", r".\1_proj.lora.", key.replace(".text_model.", "."))
    letters = {"down": "A", "up": "B"}
    return re.sub(r"\.lora(_linear_layer)?\.(down|up)\.", lambda match: f".lora_{letters[match[2]]}.", key)


def _converted(tensors: dict[str, Any], files: LoraFiles) -> dict[str, Any]:
    if any("dora_scale" in key for key in tensors):  # diffusers would leave them out
        raise ValueError("it is a DoRA")
    if not files.converter:
        return tensors
    convert = getattr(diffusers.loaders, files.converter).lora_state_dict
    if not files.separate_alphas:
        return convert(tensors)
    tensors, alphas = convert(tensors, return_alphas=True)
    return tensors | (alphas or {})


def _find(source: str) -> Path:
    """Finds the weights of a source: a file, a folder, or on the hub OWNER/NAME or OWNER/NAME/FILE."""
    local = Path(source).expanduser()
    if local.is_file():
        return local
    if local.is_dir() and len(found := list(local.glob("*.safetensors"))) == 1:
        return found[0]
    name, filename = source, _FILE
    if source.endswith(".safetensors") and source.count("/") > 1 and not source.startswith(("/", ".")):
        owner, repository, filename = source.split("/", 2)
        name = f"{owner}/{repository}"
    return Checkpoint(name, "adapter", filename).file(filename)
