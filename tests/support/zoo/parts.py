"""Tiny components that several families share. Every text encoder is 32 wide unless it is told otherwise."""

import re
import string

import diffusers as d
import torch
import transformers as t

from ..pipelines import BYTES, CHAT, SHIFTING, _language, _t5, _tokenizer

AXES = [4, 6, 6]  # the rotary axes of a head of 16
SPREAD = {"latents_mean": [0.1, -0.2, 0, 0.3], "latents_std": [1.5, 0.7, 1, 2]}
PIECES = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
VISION_TAGS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_IDS = {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
SHARP = re.compile(r"(norm_(added_)?[qk]|to_out\.0|add_v_proj|attn2\.to_[qkv]|controlnet_cond_embedding.*)\.weight")
# For messages whose content is a list of parts. At a token a byte, a whole system message would crowd out the prompt.
PARTS_CHAT = CHAT.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}"
    "{{ part.text[:8] if m.role == 'system' else part.text }}{% endif %}{% endfor %}{% endif %}",
)


def flow(**keys):
    return d.FlowMatchEulerDiscreteScheduler(**keys or SHIFTING)


def vae(kind=d.AutoencoderKL, levels=4, **keys):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    sizes = {"block_out_channels": [8, 8, 16, 16][-levels:], "norm_num_groups": 4, "layers_per_block": 1}
    return kind(**blocks | sizes | {"latent_channels": 4} | keys)


def flux2_vae(**keys):
    model = vae(d.AutoencoderKLFlux2, **keys)
    model.bn.running_mean.normal_(std=0.1)
    model.bn.running_var.uniform_(0.1, 0.5)
    return model


def qwen_vae():
    return d.AutoencoderKLQwenImage(base_dim=8, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **SPREAD)


def clip(suffix="", kind=t.CLIPTextModel, width=32):
    words = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 32, "num_hidden_layers": 2}
    config = t.CLIPTextConfig(vocab_size=514, num_attention_heads=2, bos_token_id=512, eos_token_id=513, **sizes)
    tokenizer = t.CLIPTokenizer(vocab={word: id_ for id_, word in enumerate(words)}, merges=[], model_max_length=77)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": tokenizer}


def t5_tokenizer():
    return t.T5Tokenizer(vocab=[(piece, -1.0) for piece in PIECES], extra_ids=0, model_max_length=512)


def t5(suffix=""):
    return {f"text_encoder{suffix}": _t5(len(PIECES)), f"tokenizer{suffix}": t5_tokenizer()}


def language(layers=2):
    return _language(32, layers) | {"head_dim": 16, "pad_token_id": 256, "initializer_range": 0.2}


def chat_tokenizer():
    tokenizer = _tokenizer(chat_template=PARTS_CHAT)
    tokenizer.add_tokens(VISION_TAGS, special_tokens=True)
    return tokenizer


def _multimodal(layers):
    return language(layers) | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    }


def qwen25_vl():
    config = t.Qwen2_5_VLConfig(text_config=_multimodal(2), vision_config=VISION, **VISION_IDS)
    return t.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_vl(kind=t.Qwen3VLForConditionalGeneration, layers=2):
    vision = VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return kind(t.Qwen3VLConfig(text_config=_multimodal(layers), vision_config=vision, **VISION_IDS))


def qwen35():
    """Writes about 16 letters that depend on its input, and stops."""
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1}
    linear |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
    text = _multimodal(2) | linear | {"initializer_range": 0.5, "partial_rotary_factor": 1.0}
    config = t.Qwen3_5Config(text_config=text, vision_config=VISION | {"num_position_embeddings": 16}, **VISION_IDS)
    model = t.Qwen3_5ForConditionalGeneration(config)
    allowed = {256, *map(BYTES.index, string.ascii_letters)}
    model.generation_config = t.GenerationConfig(
        eos_token_id=256,
        pad_token_id=256,
        suppress_tokens=[id_ for id_ in range(320) if id_ not in allowed],
        begin_suppress_tokens=[256],
        exponential_decay_length_penalty=(16, 2.0),
    )
    return model


def mistral3(kind, layers):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = t.Mistral3Config(
        text_config=language(layers) | {"model_type": "mistral"},
        vision_config=vision | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        image_token_index=261,
    )
    return kind(config)


def without_video(kind):
    """A processor class, under the same name, that has no video processor, since those need torchvision."""
    attributes = [name for name in kind.get_attributes() if name != "video_processor"]
    body = {"__module__": kind.__module__, "get_attributes": classmethod(lambda _: attributes)}
    return type(kind.__name__, (kind,), body)


def vl_processor(kind, patch, template=PARTS_CHAT, **keys):
    pictures = t.Qwen2VLImageProcessorPil(patch_size=patch, **keys)
    return without_video(kind)(pictures, chat_tokenizer(), chat_template=template)


def liven(model, louder=None):
    """Fills the layers that start at zero and sharpens attention, so that every input shows in the picture."""
    for key, weight in model.named_parameters():
        if not weight.any() and not key.endswith("bias"):
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3)
        if SHARP.search(key):
            weight.data *= 3
        if louder and re.search(louder, key) and key.endswith("weight"):
            weight.data *= 3


def liven_vae(model):
    """Makes an input picture's latents about as large as the noise, and gives the output some contrast."""
    if isinstance(model, (d.AutoencoderKL, d.AutoencoderKLFlux2, d.AutoencoderKLQwenImage, d.AutoencoderKLQwenImage21)):
        mean, _log_variance = model.quant_conv.weight.data.chunk(2)
        mean *= 6
    if isinstance(model, d.AutoencoderKLQwenImage):
        model.decoder.conv_in.weight.data *= 3
        model.decoder.conv_out.weight.data *= 2
