"""HunyuanImage-3: one mixture-of-experts transformer that writes text and denoises images."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from baton.config.checkpoint import Checkpoint
from baton.errors import unusable
from baton_services.backends.experts import Experts
from baton_services.backends.lora import LoraStack
from baton_services.backends.packed_experts import PackedExperts
from baton_services.backends.packing import Packed
from baton_services.models.hunyuan_image3.config import Config, at_layer
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.runtime.peak_memory import with_autocast
from baton_services.weights.build import BuildConfig, LoadedModel, MemoryEstimate, cast_on_meta
from baton_services.weights.loader import load_weights, stored_bytes
from baton_services.weights.peft_files import Target
from baton_services.weights.peft_files import read_adapter as read_adapter
from baton_services.weights.slices import shard_of

# These read a request's inputs. Not every DiT worker holds them all, so they are no part of that stage's identity.
_FOR_PROMPTS = ("model.wte.", "vae.encoder.", "vision_")
# A stage, a rank or a configuration holds each of these whole, or not at all.
_PARTS = (
    *("model.wte.", "model.ln_f.", "lm_head.", "vae.encoder.", "vae.decoder.", "vision_aligner."),
    *("vision_model.", "vision_model.head."),  # the publisher's code never reads the pooling head's output
    *("patch_embed.", "final_layer.", "time_embed.", "time_embed_2."),
    *("timestep_emb.", "guidance_emb.", "timestep_r_emb."),
)
_KV_SCALES = ("self_attn.k_scale", "self_attn.v_scale")  # for 8-bit key/value state, which Baton does not keep
splits_steps = True  # its DiT runs on guidance and sequence ranks


def degrees(checkpoint: Checkpoint) -> list[int]:
    config = checkpoint.parse("config.json", Config)
    heads, kv_heads, layers = config.num_attention_heads, config.num_key_value_heads, range(config.num_hidden_layers)
    counts = {heads, *(at_layer(config.num_experts, i) for i in layers)}
    counts |= {at_layer(config.moe_intermediate_size, i) * at_layer(config.num_shared_expert, i) for i in layers}
    dividing = (degree for degree in range(1, heads + 1) if not any(count % degree for count in counts))
    return [degree for degree in dividing if not (kv_heads % degree and degree % kv_heads)]


def estimate(checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate:
    model = _without_weights(checkpoint, build)
    kv = model.kv_shape
    token_bytes = kv.values // kv.heads * len(build.ranks.shard_range(kv.heads)) * build.dtype.itemsize
    side = checkpoint.json("config.json").get("image_base_size", MemoryEstimate.image_side)
    processor = model.config.vit_processor
    tower_side = math.isqrt(processor.max_num_patches) * processor.patch_size
    return MemoryEstimate(
        stored_bytes(model, checkpoint, build),
        token_bytes,
        model.context_length,
        meta_model=partial(_meta_model, checkpoint, build),
        image_side=side,
        image_views=((side, side), (tower_side, tower_side)) if "encoder" in model.vae else (),
    )


def _meta_model(checkpoint: Checkpoint, build: BuildConfig) -> HunyuanImage3:
    model = _without_weights(checkpoint, build)
    del model.model.layers[2:]  # the later ones only repeat the second's peak
    model.depth = len(model.model.layers)
    cast_on_meta(model, build.dtype)
    if build.device.type == "cuda":
        for half in model.vae.values():
            half.forward = partial(with_autocast, half.forward)
    return model


def load(checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
    model = _without_weights(checkpoint, build)
    optional = () if build.kind == "ar" else _FOR_PROMPTS
    loaded = load_weights(model, checkpoint, build, "model.layers.", optional, is_spare=_spare_tensors(model))
    model.model.choose_backends(build.backends, build.compile, decodes=build.kind == "ar")
    if build.kind == "dit":
        model.choose_dense_attention(build.backends)
    return loaded


def _spare_tensors(model: HunyuanImage3) -> Callable[[str], bool]:
    """Tells the tensors of the parts that this model lacks, and of other ranks' experts."""
    held = list(model.state_dict())
    absent = tuple(part for part in _PARTS if not any(name.startswith(part) for name in held))
    matrices = {f"{name}.weight" for name in adapter_targets(model)}  # with every rank's experts
    return lambda name: name.startswith(absent) or name in matrices or name.endswith(_KV_SCALES)


def _without_weights(checkpoint: Checkpoint, build: BuildConfig) -> HunyuanImage3:
    config = checkpoint.parse("config.json", Config)
    leads = build.ranks.rank == 0
    writes = leads and build.kind == "ar"
    draws = leads and build.kind == "dit"
    reads = writes or (leads and build.own_prefix)
    try:
        with torch.device("meta"):
            return HunyuanImage3(
                config, reads_tokens=reads, writes_tokens=writes, draws=draws, ranks=build.ranks
            ).eval()
    except ValueError as error:
        raise unusable(f"the sizes in {checkpoint.file('config.json')} do not make a model: {error}") from error


def meta_adapter_targets(checkpoint: Checkpoint, build: BuildConfig) -> dict[str, Target]:
    return adapter_targets(_without_weights(checkpoint, build))


def adapter_targets(model: HunyuanImage3) -> dict[str, Target]:
    """The weights that adapters may update, by the publisher's names, in which each expert is a module."""
    targets = {}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, nn.Linear | Packed):
            shard = shard_of(module)
            shape = shard.shape if shard else (module.weight.shape[0], module.weight.shape[1])
            targets[name] = Target(shape, module.weight.dtype, partial(LoraStack.attach, layer=module), shard)
        elif isinstance(module, Experts | PackedExperts):
            for projection, shape in module.shapes.items():
                for expert in range(module.count):
                    attach = partial(module.updates.__setitem__, (expert, projection)) if expert in module.own else None
                    targets[f"{name}.{expert}.{projection}"] = Target(shape, model.dtype, attach)
    return targets
