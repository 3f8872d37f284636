"""Writes networks as their publishers, ComfyUI and llama.cpp do. The libraries' own loaders then check the names."""

import json
import re
from contextlib import contextmanager

import gguf
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

DENOISER = "model.diffusion_model."
_FLUX = {
    r"time_text_embed.timestep_embedder": "time_in",
    r"time_text_embed.text_embedder": "vector_in",
    r"time_text_embed.guidance_embedder": "guidance_in",
    r"_in.linear_1": "_in.in_layer",
    r"_in.linear_2": "_in.out_layer",
    r"^context_embedder": "txt_in",
    r"^x_embedder": "img_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"(single.*)attn.norm_q.weight": r"\1norm.query_norm.scale",
    r"(single.*)attn.norm_k.weight": r"\1norm.key_norm.scale",
    r"(single.*)(attn.to_[qkv]|proj_mlp)": r"\1linear1",
    r"\.proj_out": ".linear2",
    r"\.norm\.linear": ".modulation.lin",
    r"norm1.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"attn.to_[qkv]": "img_attn.qkv",
    r"attn.add_[qkv]_proj": "txt_attn.qkv",
    r"attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    r"attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    r"attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    r"attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"ff.net.(\d)(.proj)?": r"img_mlp.\1",
    r"ff_context.net.(\d)(.proj)?": r"txt_mlp.\1",
}
_Z_IMAGE = {r"all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", r"norm_([qk])": r"\1_norm", r"to_[qkv]": "qkv"}
_UNET = {  # of two levels, with one layer in each
    r"time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d.)norm1": r"\1in_layers.0",
    r"(resnets.\d.)norm2": r"\1out_layers.0",
    r"conv1": "in_layers.2",
    r"conv2": "out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"down_blocks.(\d).(resnets|attentions).0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] != 'resnets')}",
    r"down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"mid_block.attentions.0": "middle_block.1",
    r"up_blocks.(\d).(resnets|attentions).(\d)": lambda m: (
        f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
    ),
    r"up_blocks.0.upsamplers.0": "output_blocks.1.2",
}
_VAE = {  # of four levels
    r"conv_norm_out": "norm_out",
    r"conv_shortcut": "nin_shortcut",
    r"down_blocks": "down",
    r"up_blocks.(\d)": lambda m: f"up.{3 - int(m[1])}",
    r"(up|down)samplers.0": r"\1sample",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    r"resnets": "block",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
}
_OPEN_CLIP = {
    r"^text_model\.": "",
    r"embeddings.position_embedding.weight": "positional_embedding",
    r"embeddings\.": "",
    r"final_layer_norm": "ln_final",
    r"encoder.layers": "transformer.resblocks",
    r"layer_norm": "ln_",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"self_attn": "attn",
    r"[qkv]_proj\.": "in_proj_",
    r"text_projection.weight": "text_projection",
}
_LLAMA_CPP = {
    r"^model\.(language_model\.)?": "",
    r"^(embed_tokens|shared)": "token_embd",
    r"^lm_head": "output",
    r"^norm": "output_norm",
    r"^layers": "blk",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn.o_proj": "attn_output",
    r"self_attn.([qkv])(_proj)?": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"encoder.final_layer_norm": "enc.output_norm",
    r"encoder.block": "enc.blk",
    r"layer.0.layer_norm": "attn_norm",
    r"layer.1.layer_norm": "ffn_norm",
    r"layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    r"layer.0.SelfAttention.": "attn_",
    r"layer.1.DenseReluDense.(\w+)": lambda m: {"wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}[m[1]],
}


def _renamed(state, rules):
    """Tensors that get one name are fused: the queries, the keys, the values and then the rest."""
    fused = {}
    for key in sorted(state, key=lambda key: "qkv_".index((re.search(r"[._]([qkv])[._]", key) or "__")[1])):
        name = key
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        fused.setdefault(name, []).append(state[key])
    return {name: torch.cat(parts) for name, parts in fused.items()}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def original(network):
    """A diffusers network's tensors in its publisher's layout."""
    kind, state = type(network).__name__, network.state_dict()
    if kind == "FluxTransformer2DModel":
        swapped = {name: own.roll(len(own) // 2, 0) for name, own in state.items() if name.startswith("norm_out")}
        return _renamed(state | swapped, _FLUX)
    if kind == "AutoencoderKL":
        return {name: own[..., None, None] if own.ndim == 2 else own for name, own in _renamed(state, _VAE).items()}
    return _renamed(state, {"ZImageTransformer2DModel": _Z_IMAGE, "UNet2DConditionModel": _UNET}.get(kind, {}))


def whole_pipeline(pipeline):
    """Stable Diffusion and SDXL as Stability AI saves them, and FLUX.1 as ComfyUI does."""
    clip = {
        f"text_model.{name.removeprefix('text_model.')}": own
        for name, own in pipeline.text_encoder.state_dict().items()
    }
    clip["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    if hasattr(pipeline, "transformer"):
        state = prefixed(DENOISER, original(pipeline.transformer)) | prefixed("vae.", original(pipeline.vae))
        state |= prefixed("text_encoders.clip_l.transformer.", clip) | {
            "text_encoders.clip_l.logit_scale": torch.ones(())
        }
        return state | prefixed("text_encoders.t5xxl.transformer.", pipeline.text_encoder_2.state_dict())
    state = prefixed(DENOISER, original(pipeline.unet)) | prefixed("first_stage_model.", original(pipeline.vae))
    if not hasattr(pipeline, "text_encoder_2"):
        training = {"alphas_cumprod": torch.ones(1000), "model_ema.decay": torch.ones(())}
        return state | prefixed("cond_stage_model.transformer.", clip) | training
    second = _renamed(pipeline.text_encoder_2.state_dict(), _OPEN_CLIP) | {"logit_scale": torch.ones(())}
    second["text_projection"] = second["text_projection"].T
    return (
        state
        | prefixed("conditioner.embedders.0.transformer.", clip)
        | prefixed("conditioner.embedders.1.model.", second)
    )


def llama_cpp(network):
    """A text model's tensors under llama.cpp's names, without a vision tower or a second name for a tied weight."""
    state = {name: own.data for name, own in network.named_parameters() if "visual" not in name}
    if network.config.model_type == "llama":
        for name in [name for name in state if re.search("[qk]_proj", name)]:
            state[name] = state[name].unflatten(0, (-1, 2, network.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return _renamed(state, _LLAMA_CPP)


def _is_matrix(name, tensor):
    return tensor.ndim == 2 and name.endswith(".weight") and tensor.shape[1] % 32 == 0


def save(state, path, metadata=None):
    save_file({name: tensor.clone().contiguous() for name, tensor in state.items()}, path, metadata)
    return path


def save_gguf(state, path, architecture, kind="Q8_0", keys=None):
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind]
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in state.items():
        if _is_matrix(name, tensor):
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def in_float8(state, style):
    """Returns the tensors to save, and the values that they stand for. ComfyUI has an "old" style and a "new"."""
    if style == "plain":
        stored = {name: own.to(torch.float8_e4m3fn) if own.is_floating_point() else own for name, own in state.items()}
        return stored, {name: own.to(state[name].dtype) for name, own in stored.items()}
    stored, values = dict(state), dict(state)
    for name, tensor in state.items():
        if _is_matrix(name, tensor):
            layer, scale = name.removesuffix("weight"), tensor.abs().max().float() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            values[name] = stored[name].float() * scale
            if style == "old":
                stored |= {f"{layer}scale_weight": scale, f"{layer}scale_input": torch.ones(())}
            else:
                stored |= {f"{layer}weight_scale": scale, f"{layer}comfy_quant": as_bytes({"format": "float8_e4m3fn"})}
    if style == "old":
        stored[DENOISER * name.startswith(DENOISER) + "scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    return stored, values


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


@contextmanager
def flux_converter_for(width):
    """diffusers' converter has the published width written into it."""
    convert = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    constants = tuple(width if constant == 3072 else constant for constant in convert.__code__.co_consts)
    code = convert.__code__
    convert.__code__ = code.replace(co_consts=constants)
    try:
        yield
    finally:
        convert.__code__ = code
