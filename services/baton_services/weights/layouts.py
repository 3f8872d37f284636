"""The names that tensors have in single files: the original layouts, ComfyUI's and llama.cpp's."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from baton.config.single_files import original_name

DENOISERS = ("unet", "transformer")  # the names of components
_DENOISER = "model.diffusion_model."
_AUTOENCODERS = ("first_stage_model.", "vae.")
_TEXT_ENCODER = re.compile(
    r"(cond_stage_model|conditioner\.embedders\.\d+)\.(transformer|model)\.|text_encoders\.\w+\."
)
# What a whole pipeline's file has beside its networks: the state of training, and tables that the scheduler computes.
_BESIDE_NETWORKS = re.compile(
    r"model_ema\.|denoiser\.|(\w*(alphas|betas|posterior_)\w*|logvar|sigmas|edm_mean|edm_std|v_pred|ztsnr)$"
    r"|(scaled_fp8|spiece_model)$"
    r"|(cond_stage_model|conditioner\.embedders\.\d+)\.(logit_scale|text_projection)$"
)
# The original networks have these, and never use them for a picture.
_UNUSED = re.compile(
    r"(transformer\.)?(norm_final\.weight|text_projection|logit_scale|spiece_model|rope_freqs\.weight)$"
    r"|(loss|model_ema)\."
)


def prefix_of(component: str, classes: Mapping[str, str], names: Collection[str]) -> str | None:
    """What the names of a component's tensors start with, in a file that may hold a whole pipeline.

    `classes` has the class of each of the pipeline's components. It returns "" for a file without prefixes, and None
    for one that has only other networks.
    """
    prefixes = _prefixes(names)
    if not prefixes:
        return ""
    if component in DENOISERS:
        return _DENOISER if _DENOISER in prefixes else None
    if component == "vae":
        return next((prefix for prefix in prefixes if prefix in _AUTOENCODERS), None)
    if not component.startswith("text_encoder"):
        return None
    # Encoders of one kind are in the same order in both, but for CLIP-L, which comes before CLIP-G.
    kind = _encoder_kind(classes[component])
    encoders = [name for name in sorted(classes) if name.startswith("text_encoder")]
    position = [name for name in encoders if _encoder_kind(classes[name]) == kind].index(component)
    stored = [prefix for prefix in prefixes if _TEXT_ENCODER.match(prefix) and _encoder_kind(prefix) == kind]
    stored.sort(key=lambda prefix: ("clip_g" in prefix, prefix))
    return stored[position] if position < len(stored) else None


def _prefixes(names: Collection[str]) -> list[str]:
    found = {prefix for prefix in (_DENOISER, *_AUTOENCODERS) if any(name.startswith(prefix) for name in names)}
    return sorted(found | {match[0] for name in names if (match := _TEXT_ENCODER.match(name))})


def _encoder_kind(name: str) -> str:
    return "clip" if re.search("(?i)clip|cond", name) else "t5" if "t5" in name.lower() else "other"


def strays(names: Collection[str], prefixes: Sequence[str] | None = None) -> list[str]:
    """The tensors of a whole pipeline's file that are under none of the prefixes, or else in no network at all."""
    known = tuple(_prefixes(names) if prefixes is None else prefixes)
    return [name for name in names if not (name.startswith(known) or _BESIDE_NETWORKS.match(name))]


def is_unused(name: str, network: Any) -> bool:
    """Stable Diffusion 2 stops before its text encoder's last layer, which diffusers' configuration leaves out."""
    is_last_layer = name.startswith("transformer.resblocks.23.") and network.config.num_hidden_layers == 23
    return is_last_layer or bool(_UNUSED.match(name))


def from_original(tensors: Mapping[str, Tensor], network: Any, prefix: str) -> dict[str, Tensor]:
    """Converts a single file's tensors, whose names have lost their `prefix`, to the layout of a folder."""
    if isinstance(network, transformers.PreTrainedModel):
        if prefix.startswith("text_encoders."):
            return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        if "positional_embedding" not in tensors:
            return dict(tensors)
        from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

        return convert_open_clip_checkpoint(network, {prefix + name: own for name, own in tensors.items()}, prefix)
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    name = type(network).__name__.replace("AutoencoderKLQwenImage", "AutoencoderKLWan")  # they have one architecture
    own = network.state_dict().keys()
    if name not in SINGLE_FILE_LOADABLE_CLASSES or len(own & as_in_memory(tensors, network).keys()) > 0.9 * len(own):
        return dict(tensors)  # it is in diffusers' layout already
    start = _DENOISER if name == "UNet2DConditionModel" else ""  # its converter takes no other names
    entry: Any = SINGLE_FILE_LOADABLE_CLASSES[name]
    originals = {start + original_name(key): tensor for key, tensor in tensors.items()}
    return entry["checkpoint_mapping_fn"](checkpoint=originals, config=network.config)


def as_in_memory(tensors: Mapping[str, Tensor], network: Any) -> dict[str, Tensor]:
    """Renames a folder's tensors as the network's library does while it loads them."""
    if not isinstance(network, transformers.PreTrainedModel):
        renamed = dict(tensors)
        network._fix_state_dict_keys_on_load(renamed)
        return renamed
    renamings = [own for own in get_model_conversion_mapping(network) if isinstance(own, WeightRenaming)]
    wanted, prefix = network.state_dict(), network.base_model_prefix
    return {
        name if name in wanted else rename_source_key(name, renamings, [], prefix, wanted)[0]: tensor
        for name, tensor in tensors.items()
    }
