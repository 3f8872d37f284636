"""Adapters for models in diffusers' layout. One file serves all the stages, and each takes its own networks' part.

diffusers' converters drop what they do not know, so they are asked about one layer at a time, and only for its name.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers.loaders
import torch
from diffusers.utils.state_dict_utils import convert_unet_state_dict_to_peft
from pydantic import ValidationError
from torch import Tensor, nn

from baton.errors import explain, unusable
from baton_services.backends.lora import Update
from baton_services.weights.identity import adapter_version, combine, digest
from baton_services.weights.lora_keys import StoredLayer, flat_name, group_by_layer
from baton_services.weights.lora_sources import find_lora
from baton_services.weights.lora_updates import are_copies, stored_update
from baton_services.weights.peft_files import LoraConfig, Target, read_safetensors


@dataclass(frozen=True)
class LoraFiles:
    """What a family's files may hold."""

    converter: str | None = None  # diffusers' class that knows the publisher's own names for the transformer's layers
    networks: tuple[str, ...] = ("transformer",)  # of all the stages, as in their `adaptable`
    unused: tuple[str, ...] = ()  # layers that trainers save, and that the pipeline never runs
    unet_config: Any = None  # for a model whose denoiser is a UNet


def read(source: str, targets: Mapping[str, Target], files: LoraFiles) -> tuple[dict[str, Update], str]:
    path, config_path = find_lora(source)
    tensors, metadata = read_safetensors(path)
    described = config_path.read_bytes() if config_path else metadata.get("lora_adapter_metadata", "{}").encode()
    layers = group_by_layer(tensors, path)
    if not layers:
        raise unusable(f"{path} has no LoRA tensors")
    for layer in layers:
        if files.unet_config and layer.network == "transformer":  # trainers have one prefix for both kinds
            layer.network = "unet"
        if layer.network not in files.networks:
            raise unusable(f"{path}: {layer.key} is for none of this model's networks: {', '.join(files.networks)}")
    updates: dict[str, Update] = {}
    for network in {name.partition(".")[0] for name in targets}:
        own = [layer for layer in layers if layer.network == network and f"{network}.{layer.name}" not in files.unused]
        config = _config_of(network, described, config_path or path)
        updates |= _fit(network, own, config, targets, files, path)
    identity = combine({key: key.encode() + digest(tensor) for key, tensor in tensors.items()} | {"": described})
    return updates, adapter_version(identity, (tensors[key] for key in sorted(tensors)))


def _config_of(network: str, described: bytes, path: Path) -> LoraConfig:
    """PEFT's settings. A pipeline saves them under each network's prefix, and a lone network under none."""
    try:
        keys = {key.removeprefix(f"{network}."): value for key, value in json.loads(described).items()}
        config = LoraConfig.model_validate({"lora_alpha": None} | keys | {"peft_type": "LORA"})
    except ValidationError as error:
        raise explain(path, error) from error
    except (ValueError, AttributeError) as error:
        raise unusable(f"{path}: the adapter's settings are not a JSON object") from error
    config.refuse_variants(path)
    return config


def _fit(
    network: str,
    layers: list[StoredLayer],
    config: LoraConfig,
    targets: Mapping[str, Target],
    files: LoraFiles,
    path: Path,
) -> dict[str, Update]:
    names = {flat_name(name.partition(".")[2]): name for name in targets if name.startswith(f"{network}.")}
    updates: dict[str, Update] = {}
    for layer in sorted(layers, key=lambda layer: flat_name(layer.name) not in names):  # originals before copies
        stored = stored_update(layer, config, path)
        width_out, width_in = stored.shape
        parts = {flat_name(layer.name): torch.arange(width_out)}
        if flat_name(layer.name) not in names and network in ("transformer", "unet") and files.converter:
            parts = _converted(layer.name, width_out, files) or parts
        if not names.keys() >= parts.keys():
            if stored.is_zero:
                continue
            raise unusable(f"{path}: {layer.key} is for no linear layer of this model's {network}")
        for part, rows in parts.items():
            name, update = names[part], stored.take(rows)
            if (shape := (len(rows), width_in)) != targets[name].shape:
                wanted = list(targets[name].shape)
                raise unusable(f"{path}: {layer.key} updates a weight of {list(shape)}, and {name} has {wanted}")
            if isinstance(targets[name].layer, nn.Conv2d) and not isinstance(update, tuple):
                raise unusable(f"{path}: {layer.key} is for a convolution, on which Baton serves only plain LoRA")
            if name in updates and not are_copies(updates[name], update):
                raise unusable(f"{path}: {layer.key} updates {name}, and so does another of the file's layers")
            updates.setdefault(name, update)
    return updates


def _converted(name: str, width_out: int, files: LoraFiles) -> dict[str, Tensor]:
    """Returns the flat names of diffusers' layers for a publisher's layer, and which of its rows each one has.

    The converter gets a LoRA of rank 1 whose values are the rows' numbers, so its answer holds for any kind of update.
    """
    stem = f"{name}." if ".processor." in name else f"lora_unet_{flat_name(name)}.lora_"  # XLabs' spelling, or Kohya's
    probe = {f"{stem}down.weight": torch.ones(1, 1), f"{stem}up.weight": torch.arange(width_out).float()[:, None]}
    convert = getattr(diffusers.loaders, str(files.converter)).lora_state_dict
    try:
        if files.unet_config:
            converted = convert_unet_state_dict_to_peft(convert(probe, unet_config=files.unet_config)[0])
        else:
            converted = convert(probe)
    except Exception:  # the converters raise many kinds for a layer that they do not know
        return {}
    parts = {
        flat_name(
            key.removeprefix("transformer.").removeprefix("unet.").removesuffix(".lora_B.weight")
        ): rows.flatten().long()
        for key, rows in converted.items()
        if key.endswith(".lora_B.weight")
    }
    return parts if sum(map(len, parts.values())) == width_out else {}
