"""diffusers' pipelines with random weights and byte-level tokenizers. `width` and `layers` size the transformer."""

import re
import string

import diffusers as d
import torch
import transformers as t
from tokenizers.pre_tokenizers import ByteLevel

BYTES = sorted(ByteLevel.alphabet())
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHIFTING = {"use_dynamic_shifting": True, "base_image_seq_len": 16, "max_image_seq_len": 256}


def _language(width, layers=2):
    heads = {"num_attention_heads": width // 16, "num_key_value_heads": width // 32, "num_hidden_layers": layers}
    return {"vocab_size": 320, "hidden_size": width, "intermediate_size": 2 * width, "initializer_range": 0.1} | heads


def _tokenizer(first=0, **keys):
    vocabulary = {f"<|code {id_}|>": id_ for id_ in range(first)} | {byte: first + n for n, byte in enumerate(BYTES)}
    tokenizer = t.Qwen2Tokenizer(vocab=vocabulary | {"<|endoftext|>": first + 256}, merges=[], **keys)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def _vae(**keys):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": [8, 8, 16, 16], "norm_num_groups": 4, "latent_channels": 4, "layers_per_block": 1}
    return d.AutoencoderKL(**blocks, **sizes, scaling_factor=0.7, shift_factor=0.1, **keys)


def _t5(vocabulary, width=32):
    sizes = {"d_model": width, "d_kv": 16, "d_ff": 2 * width, "num_layers": 2, "num_heads": width // 16}
    return t.T5EncoderModel(t.T5Config(vocab_size=vocabulary, feed_forward_proj="gated-gelu", **sizes))


def _heads(width):
    size = 16 if width < 256 else 64
    return width // size, size, [size // 4, 3 * size // 8, 3 * size // 8]


def qwen_image(width=32, layers=3, text=32):
    heads, size, axes = _heads(width)
    language = _language(text) | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": text}
    spread = {"latents_mean": [0.1, -0.2, 0, 0.3], "latents_std": [1.5, 0.7, 1, 2]}
    return d.QwenImagePipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(**SHIFTING, shift_terminal=0.02),
        vae=d.AutoencoderKLQwenImage(base_dim=8, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **spread),
        text_encoder=t.Qwen2_5_VLForConditionalGeneration(
            t.Qwen2_5_VLConfig(text_config=language, vision_config=vision)
        ),
        tokenizer=_tokenizer(),
        transformer=d.QwenImageTransformer2DModel(2, 16, 4, layers, size, heads, text, axes_dims_rope=axes),
    )


def z_image(width=32, layers=2, text=32):
    heads, _, axes = _heads(width)
    sizes = {"dim": width, "n_layers": layers, "n_refiner_layers": 1, "n_heads": heads, "n_kv_heads": heads}
    transformer = d.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=text, axes_dims=axes, **sizes)
    for filler in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(filler)
    return d.ZImagePipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=6),
        vae=_vae(),
        text_encoder=t.Qwen3Model(t.Qwen3Config(**_language(text, layers=3), head_dim=16)),
        tokenizer=_tokenizer(chat_template=CHAT),
        transformer=transformer,
    )


def flux(width=32, layers=3, text=32, distilled=True):
    heads, size, axes = _heads(width)
    words = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    clip = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    clip |= {"num_attention_heads": 2, "bos_token_id": 512, "eos_token_id": 513}
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    double = -(-layers // 3)
    return d.FluxPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(**SHIFTING if distilled else {}),
        vae=_vae(),
        text_encoder=t.CLIPTextModel(t.CLIPTextConfig(**clip)),
        tokenizer=t.CLIPTokenizer(vocab={word: id_ for id_, word in enumerate(words)}, merges=[], model_max_length=77),
        text_encoder_2=_t5(len(pieces), text),
        tokenizer_2=t.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        transformer=d.FluxTransformer2DModel(
            1, 16, None, double, layers - double, size, heads, text, 16, distilled, axes
        ),
    )


def glm_image(width=32, layers=3):
    heads, size, _ = _heads(width)
    tags = {"image_token": "<|image|>", "grid_bos_token": "<sop>", "grid_eos_token": "<eop>"}
    tokenizer = _tokenizer(96, extra_special_tokens=tags, bos_token="<|start of image|>")
    tokenizer.add_tokens(["<|end of image|>"], special_tokens=True)
    part = "{{ '<|start of image|><|image|><|end of image|>' if part.type == 'image' else part.text }}"
    template = "{% for m in messages %}{% for part in m.content %}" + part + "{% endfor %}{% endfor %}"
    patches = {"patch_size": 16, "merge_size": 1, "temporal_patch_size": 1, "min_pixels": 64**2, "max_pixels": 256**2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 2, 1], "partial_rotary_factor": 0.5}
    language = _language(32) | {"vocab_size": 384, "vision_vocab_size": 96, "rope_parameters": rope}
    config = t.GlmImageConfig(
        text_config=language | {"pad_token_id": 352, "eos_token_id": 383},
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "image_size": 32},
        vq_config={"embed_dim": 16, "num_embeddings": 96, "latent_channels": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<|image|>"),
        image_start_token_id=tokenizer.bos_token_id,
        image_end_token_id=tokenizer.convert_tokens_to_ids("<|end of image|>"),
    )
    prior = t.GlmImageForConditionalGeneration(config)
    prior.generation_config.update(do_sample=True, temperature=0.9, top_p=0.75)
    return d.GlmImagePipeline(
        tokenizer=t.ByT5Tokenizer(),
        processor=t.GlmImageProcessor(t.GlmImageImageProcessorPil(**patches), tokenizer, template),
        text_encoder=_t5(384),
        vision_language_encoder=prior,
        vae=_vae(latents_mean=[0.1, -0.2, 0, 0.3], latents_std=[1.5, 0.7, 1, 2]),
        transformer=d.GlmImageTransformer2DModel(2, 4, 4, layers, size, heads, 32, 16, 8, 96),
        scheduler=d.FlowMatchEulerDiscreteScheduler(
            **SHIFTING, base_shift=0.25, max_shift=0.75, time_shift_type="linear"
        ),
    )


FAMILIES = {make.__name__: make for make in (qwen_image, z_image, flux, glm_image)}


def saved(name, folder, sharpness=3, **sizes):
    torch.manual_seed(0)
    pipeline = FAMILIES[name](**sizes)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    for key, weight in pipeline.transformer.named_parameters():  # so that the prompt shows in the picture
        weight.data *= sharpness if re.search(r"(norm_(added_)?[qk]|to_out\.0|add_v_proj)\.weight", key) else 1
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, prompt, seed, size, steps, guidance=None, **options):
    """Takes Baton's names for the options."""
    width, height = map(int, size.split("x"))
    if guidance is not None:
        options["true_cfg_scale" if isinstance(pipeline, d.QwenImagePipeline) else "guidance_scale"] = guidance
    generator = torch.Generator().manual_seed(seed)
    return pipeline(
        prompt, width=width, height=height, num_inference_steps=steps, generator=generator, **options
    ).images[0]


def cases_for(name):
    """Square and not, with and without guidance and a negative prompt, from prompts of different lengths."""
    unguided = {"size": "64x64", "guidance": 0 if name == "z_image" else 1}
    guided = {"size": "64x64", "guidance": 2.5} | ({"negative_prompt": " "} if name == "qwen_image" else {})
    negative = {"size": "96x64", "guidance": 3} | ({} if name == "glm_image" else {"negative_prompt": "dull " * 9})
    negative |= {"true_cfg_scale": 2} if name == "flux" else {}
    prompts = [
        "a cat",
        "a sign that says \"OPEN\" and '24h' at dusk",
        "雪の狐, 「雪」 " * 4,
        "a red teapot in a forest " * 4,
    ]
    options = [unguided, guided, negative, {"size": "64x64"}]
    return [
        {"prompt": text, "seed": n, "steps": 3 + n} | own
        for n, (text, own) in enumerate(zip(prompts, options, strict=True))
    ]


def save_lora(name, folder, seed=0):
    """Saves a random LoRA of all the linear layers as diffusers does, and gives a new pipeline that has loaded it."""
    pipeline, generator, layers = saved(name, folder / "base"), torch.Generator().manual_seed(seed), {}
    for part in ["transformer", *["text_encoder"] * (name == "flux")]:
        linear = [(n, m) for n, m in getattr(pipeline, part).named_modules() if isinstance(m, torch.nn.Linear)]
        layers[f"{part}_lora_layers"] = {
            f"{layer}.lora_{side}.weight": 0.07 * torch.randn(shape, generator=generator)
            for layer, module in linear
            for side, shape in (("A", (4, module.in_features)), ("B", (module.out_features, 4)))
        }
    modules = sorted({key.partition(".lora_")[0] for key in layers["transformer_lora_layers"]})
    layers["transformer_lora_adapter_metadata"] = {"r": 4, "lora_alpha": 6, "target_modules": modules}
    if name == "flux":
        modules = sorted({key.partition(".lora_")[0] for key in layers["text_encoder_lora_layers"]})
        layers["text_encoder_lora_adapter_metadata"] = {"r": 4, "lora_alpha": 4, "target_modules": modules}
    (d.FluxPipeline if name == "glm_image" else type(pipeline)).save_lora_weights(folder / "lora", **layers)
    if name == "glm_image":  # its pipeline has no loader of its own
        pipeline.transformer.load_lora_adapter(folder / "lora", weight_name="pytorch_lora_weights.safetensors")
    else:
        pipeline.load_lora_weights(folder / "lora")
    return pipeline
