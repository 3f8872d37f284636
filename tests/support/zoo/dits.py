"""SD3, GLM-Image and the other diffusion transformers."""

import diffusers as d
import transformers as t

from .. import pipelines
from ..pipelines import SHIFTING, _vae
from .entry import Case, Entry, siblings
from .parts import (
    AXES,
    PIECES,
    chat_tokenizer,
    clip,
    flow,
    flux2_vae,
    language,
    mistral3,
    qwen3_vl,
    t5,
    t5_tokenizer,
    vae,
)

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
SHORT = {"max_sequence_length": 64}
UNBINNED = {"use_resolution_binning": False}  # or the size is rounded to one of about 1024x1024
SD3 = HEADS | {"sample_size": 8, "in_channels": 16, "out_channels": 16, "pos_embed_max_size": 32, "qk_norm": "rms_norm"}
SD3 |= {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32}


def sd3():
    return d.StableDiffusion3Pipeline(
        transformer=d.SD3Transformer2DModel(num_layers=3, **SD3),
        scheduler=flow(shift=3),
        vae=vae(latent_channels=16, scaling_factor=0.7, shift_factor=0.1),  # its inpainting insists on 16
        **clip("", t.CLIPTextModelWithProjection, width=16),
        **clip("_2", t.CLIPTextModelWithProjection, width=16),
        **t5("_3"),
    )


def sd3_controlnet(_pipeline):
    return d.SD3ControlNetModel(num_layers=2, **SD3)


def glm_image():
    parts = pipelines.glm_image().components
    sizes = {"patch_size": 16, "temporal_patch_size": 1, "merge_size": 1}
    pictures = t.GlmImageImageProcessorPil(**sizes, size={"shortest_edge": 32 * 32, "longest_edge": 2048 * 2048})
    template = (
        "{% for m in messages %}{% for part in m.content %}{% if part.type == 'image' %}"
        "<|start of image|><|image|><|end of image|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )
    tokenizer = parts["processor"].tokenizer
    tokenizer.add_tokens(["<|end of image|>"], special_tokens=True)
    parts["vision_language_encoder"].config.image_end_token_id = tokenizer.convert_tokens_to_ids("<|end of image|>")
    return d.GlmImagePipeline(**parts | {"processor": t.GlmImageProcessor(pictures, tokenizer, template)})


def pixart():
    sizes = {"num_layers": 2, "cross_attention_dim": 32, "caption_channels": 32, "use_additional_conditions": False}
    transformer = d.PixArtTransformer2DModel(**HEADS, **sizes)
    return d.PixArtSigmaPipeline(vae=vae(), transformer=transformer, scheduler=d.DPMSolverMultistepScheduler(), **t5())


def _gemma():
    return {"text_encoder": t.Gemma2Model(t.Gemma2Config(**language(3))), "tokenizer": chat_tokenizer()}


def sana():
    levels = {"block_out_channels": [8] * 6, "layers_per_block": [1] * 6, "qkv_multiscales": [()] * 6}
    levels = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in levels.items()}
    resampling = {"upsample_block_type": "interpolate", "downsample_block_type": "conv"}
    flowing = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3}
    return d.SanaPipeline(
        vae=d.AutoencoderDC(latent_channels=4, **levels, **resampling),
        transformer=d.SanaTransformer2DModel(4, 4, 2, 16, 2, 2, 16, 32, 32),
        scheduler=d.DPMSolverMultistepScheduler(**flowing),
        **_gemma(),
    )


def lumina2():
    sizes = {"hidden_size": 32, "num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1}
    transformer = d.Lumina2Transformer2DModel(
        in_channels=4, multiple_of=16, axes_dim_rope=AXES, cap_feat_dim=32, **sizes
    )
    return d.Lumina2Pipeline(transformer=transformer, scheduler=flow(shift=6), vae=_vae(), **_gemma())


def auraflow():
    config = t.UMT5Config(vocab_size=len(PIECES), d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    transformer = d.AuraFlowTransformer2DModel(8, 2, 4, 1, 2, 16, 2, 32, 32)
    return d.AuraFlowPipeline(t5_tokenizer(), t.UMT5EncoderModel(config), vae(), transformer, flow(shift=1.73))


def cogview4():
    return d.CogView4Pipeline(
        tokenizer=t.ByT5Tokenizer(),  # the empty negative prompt must have a token
        text_encoder=t.GlmModel(t.GlmConfig(**language(3), eos_token_id=256)),
        vae=vae(),
        transformer=d.CogView4Transformer2DModel(2, 4, 4, 2, 16, 2, 32, 16, 8),
        scheduler=flow(**SHIFTING, base_shift=0.25, max_shift=0.75, time_shift_type="linear"),
    )


def ideogram4():
    transformers = [d.Ideogram4Transformer2DModel(16, 2, 16, 2, 64, 16, 13 * 32, mrope_section=(4, 2, 2)) for _ in "ab"]
    encoder = qwen3_vl(t.Qwen3VLModel, layers=36)  # the pipeline reads 13 layers, up to the 36th
    return d.Ideogram4Pipeline(flow(shift=1), flux2_vae(), encoder, chat_tokenizer(), *transformers)


def ernie_image():
    return d.ErnieImagePipeline(
        transformer=d.ErnieImageTransformer2DModel(32, 2, 2, 64, 16, 16, text_in_dim=32, rope_axes_dim=AXES),
        vae=flux2_vae(),
        text_encoder=mistral3(t.Mistral3Model, layers=3),
        tokenizer=chat_tokenizer(),
        scheduler=flow(shift=4),
    )


ENTRIES = {
    "sd3": Entry(
        "Stable Diffusion 3",
        sd3,
        (*siblings("StableDiffusion3"), Case("StableDiffusion3ControlNetPipeline", control=True)),
        sd3_controlnet,
        SHORT,
    ),
    "glm-image": Entry("GLM-Image", glm_image, (Case("GlmImagePipeline"),)),
    "pixart": Entry("PixArt-Sigma", pixart, (Case("PixArtSigmaPipeline"),), options=SHORT | UNBINNED, louder="caption"),
    "sana": Entry("Sana", sana, (Case("SanaPipeline"),), options=SHORT | UNBINNED),
    "lumina2": Entry("Lumina 2", lumina2, (Case("Lumina2Pipeline"),)),
    "auraflow": Entry(
        "AuraFlow",
        auraflow,
        (Case("AuraFlowPipeline"),),
        options=SHORT,
        louder=r"norm1|context|_[qkv]|to_out|to_add_out|time_step_proj",
    ),
    "cogview4": Entry("CogView4", cogview4, (Case("CogView4Pipeline"),)),
    "ideogram4": Entry(
        "Ideogram 4",
        ideogram4,
        (Case("Ideogram4Pipeline"),),
        options=SHORT | {"guidance_schedule": None},  # the default one fits only 48 steps and no `guidance_scale`
    ),
    "ernie-image": Entry("ERNIE-Image", ernie_image, (Case("ErnieImagePipeline"),)),
}
