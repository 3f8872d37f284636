"""FLUX.1, FLUX.2 and Chroma."""

import diffusers as d
import transformers as t

from .. import pipelines
from .entry import Case, Entry, siblings
from .parts import AXES, chat_tokenizer, flow, flux2_vae, language, mistral3, t5

SHORT = {"max_sequence_length": 64}
GATES = r"modulation|context_embedder|add_v_proj"
HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
# Spelled out, since `from_config` and `from_transformer` put the real sizes in place of positional arguments.
FLUX = HEADS | {"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 32}
FLUX |= {"pooled_projection_dim": 16, "guidance_embeds": True, "axes_dims_rope": AXES}


def controlnet(_pipeline):
    return d.FluxControlNetModel(**FLUX)


def kontext():
    return d.FluxKontextPipeline(**pipelines.flux().components)


def fill():
    parts = {name: part for name, part in pipelines.flux().components.items() if part is not None}
    # The latents, those of the masked picture, and the mask's 16x16 pixels.
    channels = {"in_channels": 16 + 16 + 256, "out_channels": 16}
    parts["transformer"] = d.FluxTransformer2DModel(**FLUX | channels)
    return d.FluxFillPipeline(**parts)


def _flux2_parts(guidance):
    sizes = {"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 3 * 32}
    transformer = d.Flux2Transformer2DModel(**sizes, **HEADS, axes_dims_rope=[4] * 4, guidance_embeds=guidance)
    return {"scheduler": flow(), "vae": flux2_vae(), "transformer": transformer}


def flux2():
    """A published one has a PixtralProcessor for its tokenizer. That class needs torchvision."""
    encoder = mistral3(t.Mistral3ForConditionalGeneration, 31)  # the pipeline reads layers 10, 20 and 30
    return d.Flux2Pipeline(text_encoder=encoder, tokenizer=chat_tokenizer(), **_flux2_parts(guidance=True))


def klein():
    encoder = t.Qwen3ForCausalLM(t.Qwen3Config(**language(28)))  # the pipeline reads layers 9, 18 and 27
    return d.Flux2KleinPipeline(text_encoder=encoder, tokenizer=chat_tokenizer(), **_flux2_parts(guidance=False))


def chroma():
    sizes = {"in_channels": 16, "num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 32}
    approximator = {"approximator_num_channels": 16, "approximator_hidden_dim": 32, "approximator_layers": 1}
    transformer = d.ChromaTransformer2DModel(**sizes, **approximator, **HEADS, axes_dims_rope=AXES)
    return d.ChromaPipeline(scheduler=flow(shift=3), vae=pipelines._vae(), transformer=transformer, **t5())


def _both(name, images=1):
    return Case(name), Case(name, "edit", images=images)


ENTRIES = {
    "flux": Entry(
        "FLUX.1", pipelines.flux, siblings("Flux") + siblings("FluxControlNet", control=True), controlnet, SHORT
    ),
    "kontext": Entry(
        "FLUX.1 Kontext",
        kontext,
        (*_both("FluxKontextPipeline"), Case("FluxKontextInpaintPipeline", "inpaint")),
        options=SHORT | {"max_area": 96 * 64},  # it scales any size to this area
        sizes=("96x64", "64x96"),
        patches={
            f"diffusers.pipelines.flux.{module}.PREFERRED_KONTEXT_RESOLUTIONS": [(96, 64), (64, 64), (64, 96)]
            for module in ("pipeline_flux_kontext", "pipeline_flux_kontext_inpaint")
        },
    ),
    "fill": Entry("FLUX.1 Fill", fill, (Case("FluxFillPipeline", "inpaint"),), options=SHORT),
    "flux2": Entry("FLUX.2", flux2, _both("Flux2Pipeline", images=2), options=SHORT, louder=GATES),
    "klein": Entry(
        "FLUX.2 klein",
        klein,
        (*_both("Flux2KleinPipeline"), Case("Flux2KleinInpaintPipeline", "inpaint")),
        options=SHORT,
        louder=GATES,
    ),
    "chroma": Entry("Chroma", chroma, siblings("Chroma")[:2], options=SHORT),
}
