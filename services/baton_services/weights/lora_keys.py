"""Sorts the tensors of a LoRA file by layer, however its trainer spells their keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from baton.errors import unusable

_NAMED = r"(\.default(_\d+)?)?"  # PEFT's name for an adapter, which some trainers leave in
_ROLES = {
    "down": rf"(lora_A|lora_down|(lora\.|lora_linear_layer\.)?down){_NAMED}\.weight",
    "up": rf"(lora_B|lora_up|(lora\.|lora_linear_layer\.)?up){_NAMED}\.weight",
    "bias": rf"lora_B{_NAMED}\.bias",
    "magnitude": rf"lora_magnitude_vector{_NAMED}(\.weight)?",
    "alpha": "alpha",
    **{role: f"lokr_{role}{_NAMED}" for role in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b")},
}
_KEYS = {role: re.compile(rf"(.+?)\.{ending}") for role, ending in _ROLES.items()}
# The first that matches names the network.
_PREFIXES = {
    "text_encoder_2": r"text_encoder_2\.|lora_te[23]_|text_encoders\.t5xxl\.transformer\.",
    "text_encoder": r"text_encoder\.|lora_te1?_|text_encoders\.\w+\.transformer\.",
    "unet": r"unet\.",
    "transformer": r"(transformer\.|(model\.)?diffusion_model\.|lora_unet_|lora_transformer_|lycoris_)?",
}
_WRAPPERS = re.compile("^(model_|language_model_|text_model_)+")  # they vary with transformers' class and version
_REASONS = {
    "dora_scale": "is LyCORIS's form of DoRA, which diffusers would leave out; Baton serves DoRA as PEFT saves it",
    "hada_": "belongs to a LoHa; Baton serves LoRA, DoRA and LoKr",
}


@dataclass
class StoredLayer:
    key: str  # of one of its tensors, for messages
    network: str
    name: str  # within the network, as the file spells it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role, in float32


def flat_name(name: str) -> str:
    """A layer's name with underscores for dots, as Kohya writes it, in which form all spellings agree."""
    return _WRAPPERS.sub("", name.replace(".", "_"))


def group_by_layer(tensors: Mapping[str, Tensor], path: Path) -> list[StoredLayer]:
    """Refuses any tensor whose role it does not know."""
    layers: dict[tuple[str, str], StoredLayer] = {}
    for key, tensor in tensors.items():
        if key.endswith((".diff", ".diff_b")) and not tensor.float().any():  # ComfyUI writes one for every weight
            continue
        role, module = _role_of(key, path)
        if role != "alpha" and not tensor.is_floating_point():
            raise unusable(f"{path}: {key} is stored as {tensor.dtype}, and must be floats")
        network, name = _network_of(module.removeprefix("base_model.model."))
        layer = layers.setdefault((network, flat_name(name)), StoredLayer(key, network, name))
        if role in layer.tensors:
            raise unusable(f"{path}: {key} is in the file twice, in two spellings")
        layer.tensors[role] = tensor.float()
    return list(layers.values())


def _role_of(key: str, path: Path) -> tuple[str, str]:
    """Returns the tensor's role and its module's name."""
    for role, pattern in _KEYS.items():
        if match := pattern.fullmatch(key):
            return role, match[1]
    reasons = (reason for mark, reason in _REASONS.items() if mark in key)
    raise unusable(f"{path}: {key} {next(reasons, 'is not a LoRA factor, nor a part of a DoRA or a LoKr')}")


def _network_of(module: str) -> tuple[str, str]:
    matches = ((network, re.match(prefix, module)) for network, prefix in _PREFIXES.items())
    network, name = next((network, module[match.end() :]) for network, match in matches if match)
    name = re.sub(r"\.processor\.(to_[qkv])_lora$", r".\1", name).replace(".processor.to_out_lora", ".to_out.0")
    return network, re.sub(r"\.to_(q|k|v|out)_lora$", r".\1_proj", name)  # diffusers' oldest names for CLIP's layers
