"""Qwen-Image, and the other families that read their prompts with a Qwen model."""

import diffusers as d
import transformers as t

from .. import pipelines
from .entry import Case, Entry, siblings
from .parts import AXES, SPREAD, chat_tokenizer, flow, qwen3_vl, qwen25_vl, qwen_vae, vl_processor

VALUES = r"to_v|add_v_proj|proj_out|controlnet_blocks"
MODULE = "diffusers.pipelines.qwenimage.pipeline_qwenimage"


def qwen_controlnet(_pipeline):
    return d.QwenImageControlNetModel(2, 16, 4, 2, 16, 2, 32, AXES)


def _edit_parts():
    processor = vl_processor(t.Qwen2VLProcessor, 14, size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    seeing = {"text_encoder": qwen25_vl(), "tokenizer": chat_tokenizer(), "processor": processor}
    return pipelines.qwen_image().components | seeing


def qwen_edit():
    return d.QwenImageEditPipeline(**_edit_parts())


def qwen_edit_plus():
    return d.QwenImageEditPlusPipeline(**_edit_parts())


def small_dimensions(_area, ratio):
    """Stands in for `calculate_dimensions` where its area is the literal 1024 * 1024: the shorter side is 64."""
    return 32 * round(2 * max(ratio, 1)), 32 * round(2 / min(ratio, 1)), None


def qwen_image21():
    sizes = {"base_dim": 8, "decoder_base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 2, 2, 2], "num_res_blocks": 1}
    return d.QwenImage21Pipeline(
        scheduler=flow(),
        vae=d.AutoencoderKLQwenImage21(**sizes, **SPREAD),
        text_encoder=qwen3_vl(),
        processor=vl_processor(t.Qwen3VLProcessor, 16, size={"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096}),
        transformer=d.QwenImage21Transformer2DModel(1, 4, 4, 3, 16, 2, 32, axes_dims_rope=AXES),
    )


def z_controlnet(_pipeline):
    sizes = {"dim": 32, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    return d.ZImageControlNetModel(control_layers_places=[0, 1], control_in_dim=4, **sizes)


def krea2():
    image = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64, "axes_dims_rope": AXES}
    text = {"text_hidden_dim": 32, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
    text |= {"text_intermediate_size": 32, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
    return d.Krea2Pipeline(
        scheduler=flow(),
        vae=qwen_vae(),
        text_encoder=qwen3_vl(t.Qwen3VLModel, layers=3),
        tokenizer=chat_tokenizer(),
        transformer=d.Krea2Transformer2DModel(16, 2, 16, num_text_layers=2, **image, **text),
        text_encoder_select_layers=(1, 2),
    )


ENTRIES = {
    "qwen-image": Entry(
        "Qwen-Image",
        pipelines.qwen_image,
        (*siblings("QwenImage"), Case("QwenImageControlNetPipeline", control=True)),
        qwen_controlnet,
        true_cfg=True,
        louder=VALUES,
    ),
    "qwen-edit": Entry(
        "Qwen-Image-Edit",
        qwen_edit,
        (Case("QwenImageEditPipeline", "edit"), Case("QwenImageEditInpaintPipeline", "inpaint")),
        patches={f"{MODULE}_{name}.calculate_dimensions": small_dimensions for name in ("edit", "edit_inpaint")},
        true_cfg=True,
        louder=VALUES,
    ),
    "qwen-edit-plus": Entry(
        "Qwen-Image-Edit-Plus",
        qwen_edit_plus,
        (Case("QwenImageEditPlusPipeline", "edit", images=2),),
        patches={f"{MODULE}_edit_plus.VAE_IMAGE_SIZE": 64 * 64},
        true_cfg=True,
        louder=VALUES,
    ),
    "qwen-image21": Entry(
        "Qwen-Image 2.1",
        qwen_image21,
        (Case("QwenImage21Pipeline"), Case("QwenImage21Pipeline", "edit")),
        options={"output_resolution": 64},  # input pictures are scaled to its square
        true_cfg=True,
        louder=VALUES,
    ),
    "z-image": Entry(
        "Z-Image",
        pipelines.z_image,
        (*siblings("ZImage"), Case("ZImageControlNetPipeline", control=True)),
        z_controlnet,
        {"max_sequence_length": 96},
        unguided=0,
    ),
    "krea2": Entry(
        "Krea 2",
        krea2,
        (Case("Krea2Pipeline"),),
        options={"max_sequence_length": 192},
        unguided=0,
        louder=r"to_[qkv]|final_layer",
    ),
}
