"""Stable Diffusion and the other pipelines around a UNet, each with another scheduler."""

import diffusers as d
import transformers as t

from .entry import Case, Entry, siblings
from .parts import clip, vae

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def unet(**keys):
    blocks = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    }
    sizes = {"block_out_channels": [16, 32], "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    return d.UNet2DConditionModel(**blocks | sizes | {"sample_size": 8, "cross_attention_dim": 32} | keys)


def controlnet(pipeline):
    return d.ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=(4, 4, 8, 8))


def sd(kind, scheduler, **keys):
    return kind(vae=vae(scaling_factor=0.7), unet=unet(**keys), scheduler=scheduler, **clip(), **UNCHECKED)


def sd15():
    return sd(d.StableDiffusionPipeline, d.DPMSolverMultistepScheduler(**BETAS))


def sd15_inpainting():
    return sd(d.StableDiffusionInpaintPipeline, d.PNDMScheduler(**BETAS, skip_prk_steps=True), in_channels=9)


def pix2pix():
    return sd(d.StableDiffusionInstructPix2PixPipeline, d.UniPCMultistepScheduler(**BETAS), in_channels=8)


def lcm():
    return sd(d.LatentConsistencyModelPipeline, d.LCMScheduler(**BETAS), time_cond_proj_dim=8)


def sdxl_parts():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    return {
        "vae": vae(scaling_factor=0.7),
        "unet": unet(**added, projection_class_embeddings_input_dim=6 * 4 + 16, use_linear_projection=True),
        "scheduler": d.EulerAncestralDiscreteScheduler(**BETAS, timestep_spacing="leading"),
        **clip(width=16),
        **clip("_2", t.CLIPTextModelWithProjection, width=16),
    }


def sdxl():
    return d.StableDiffusionXLPipeline(**sdxl_parts())


def upscaler():
    return d.StableDiffusionUpscalePipeline(
        vae=vae(levels=3, scaling_factor=0.08333),
        unet=unet(in_channels=7, num_class_embeds=1000),
        low_res_scheduler=d.DDPMScheduler(),
        scheduler=d.DDIMScheduler(**BETAS, clip_sample=False, prediction_type="v_prediction"),
        **clip(),
    )


def kandinsky22():
    blocks = {
        "down_block_types": ["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"],
        "up_block_types": ["SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"],
        "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    }
    embedding = {"addition_embed_type": "image", "encoder_hid_dim": 32, "encoder_hid_dim_type": "image_proj"}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = t.CLIPVisionConfig(**sizes, projection_dim=32, image_size=28, patch_size=14)
    movq = vae(d.VQModel, vq_embed_dim=4, norm_type="spatial", block_out_channels=[32] * 4)
    movq.quantize.embedding.weight.data.normal_()
    movq.decoder.conv_out.weight.data *= 0.1  # or most pixels are clipped
    return d.KandinskyV22CombinedPipeline(
        unet=unet(**blocks, **embedding, out_channels=8, attention_head_dim=16, resnet_time_scale_shift="scale_shift"),
        scheduler=d.DDPMScheduler(variance_type="learned_range", clip_sample=False),
        movq=movq,
        prior_prior=d.PriorTransformer(2, 16, 2, embedding_dim=32),
        prior_image_encoder=t.CLIPVisionModelWithProjection(vision),
        prior_scheduler=d.UnCLIPScheduler(prediction_type="sample", clip_sample_range=10),
        prior_image_processor=t.CLIPImageProcessorPil(size=28, crop_size=28),
        **{f"prior_{name}": part for name, part in clip("", t.CLIPTextModelWithProjection).items()},
    )


def _six(prefix):
    return siblings(prefix) + siblings(f"{prefix}ControlNet", control=True)


LCM = (Case("LatentConsistencyModelPipeline"), Case("LatentConsistencyModelImg2ImgPipeline", "redraw"))
ENTRIES = {
    "sd15": Entry("Stable Diffusion", sd15, _six("StableDiffusion"), controlnet),
    "sd15-inpainting": Entry("Stable Diffusion", sd15_inpainting, (Case("StableDiffusionInpaintPipeline", "inpaint"),)),
    "sdxl": Entry("SDXL", sdxl, _six("StableDiffusionXL"), controlnet),
    "pix2pix": Entry("InstructPix2Pix", pix2pix, (Case("StableDiffusionInstructPix2PixPipeline", "edit"),)),
    "upscaler": Entry(
        "Stable Diffusion x4 upscaler",
        upscaler,
        (Case("StableDiffusionUpscalePipeline", "edit"),),
        sizes=("32x32", "64x32"),  # of the input picture
    ),
    "lcm": Entry("LCM", lcm, LCM),
    "kandinsky22": Entry(
        "Kandinsky 2.2",
        kandinsky22,
        (Case("KandinskyV22CombinedPipeline"), Case("KandinskyV22Img2ImgCombinedPipeline", "redraw")),
        options={"prior_num_inference_steps": 3},
        sizes=("64x64", "128x128"),  # it rounds sides up to multiples of 64, and a redraw swaps them
        louder=r"add_embedding|encoder_hid_proj|time_emb_proj",
    ),
}
