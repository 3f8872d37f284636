"""Checkpoints that are saved as Modular pipelines. Anima and FLUX.3 have no other form."""

import diffusers as d
import transformers as t

from .entry import Case, Entry
from .parts import chat_tokenizer, flow, flux2_vae, language, qwen3_vl, qwen35, qwen_vae, t5_tokenizer, vl_processor
from .unets import sdxl_parts

# A random model heeds only its last few tokens, so these must be the user's own words.
REQUEST_LAST = (
    "{% for part in messages[-1].content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text | replace('Output the caption.', '') | trim }}{% endif %}{% endfor %}"
)


def _assembled(blocks, **parts):
    pipeline = blocks().init_pipeline()
    pipeline.update_components(**parts)
    return pipeline


def anima():
    sizes = {"text_embed_dim": 32, "adaln_lora_dim": 8, "max_size": (4, 32, 32), "extra_pos_embed_type": None}
    sizes |= {"concat_padding_mask": False}  # which needs torchvision
    return _assembled(
        d.AnimaAutoBlocks,
        text_encoder=t.Qwen3Model(t.Qwen3Config(**language())),
        tokenizer=chat_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=d.AnimaTextConditioner(32, 32, 32, 1, 2, target_vocab_size=128, min_sequence_length=32),
        transformer=d.CosmosTransformer3DModel(4, 4, 2, 16, 2, **sizes),
        vae=qwen_vae(),
        scheduler=flow(shift=3),
    )


def flux3():
    return _assembled(
        d.Flux3AutoBlocks,
        prompt_upsampler=qwen35(),
        prompt_upsampler_processor=vl_processor(t.Qwen3VLProcessor, 16, template=REQUEST_LAST),
        text_encoder=qwen3_vl(layers=33),  # the pipeline reads every fourth layer up to 32
        tokenizer=vl_processor(t.Qwen3VLProcessor, 16),
        transformer=d.Flux3Transformer2DModel(16, 16, 1, 2, 16, 2, 8 * 32, axes_dims_rope=[4] * 4),
        vae=flux2_vae(),
    )


def sdxl():
    return _assembled(d.StableDiffusionXLAutoBlocks, **sdxl_parts())


def _cases(name, *tasks):
    return tuple(Case(name, task) for task in ("image", *tasks))


ENTRIES = {
    "anima": Entry("Anima", anima, _cases("AnimaModularPipeline", "redraw")),
    "flux3": Entry(
        "FLUX.3", flux3, _cases("Flux3ModularPipeline", "edit"), louder=r"modulation|context_embedder|to_out"
    ),
    "sdxl-modular": Entry("SDXL", sdxl, _cases("StableDiffusionXLModularPipeline", "redraw", "inpaint")),
}
