"""Tiny video pipelines with random weights, what diffusers makes with them, and reading a video's file."""

import io

import av
import diffusers as d
import numpy as np
import torch
import transformers as t
from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder
from PIL import Image, ImageSequence

from tests.support.zoo import parts


def wan(kind=d.WanPipeline, in_channels=4, width=24, layers=2, vae_width=8):
    def transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": width // 2, "ffn_dim": 2 * width, "num_layers": layers}
        return d.WanTransformer3DModel(in_channels=in_channels, out_channels=4, text_dim=32, freq_dim=16, **sizes)

    text = t.UMT5Config(vocab_size=len(parts.PIECES), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return kind(
        tokenizer=parts.t5_tokenizer(),
        text_encoder=t.UMT5EncoderModel(text),
        vae=d.AutoencoderKLWan(base_dim=vae_width, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1, **parts.SPREAD),
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3),
        transformer=transformer(),
        transformer_2=transformer(),
        boundary_ratio=0.8,
    )


def ltx2():
    video = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 12}
    audio = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 4}
    audio = {f"audio_{key}": value for key, value in (audio | {"cross_attention_dim": 8}).items()}
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "num_learnable_registers": 8}
    connectors = {f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    gemma = t.Gemma3Config(text_config=parts.language(), vision_config=vision | {"image_size": 32, "patch_size": 2})
    return d.LTX2Pipeline(
        scheduler=parts.flow(),
        vae=d.AutoencoderKLLTX2Video(
            latent_channels=4,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(8, 16, 32),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=d.AutoencoderKLLTX2Audio(base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8),
        text_encoder=t.Gemma3ForConditionalGeneration(gemma),
        tokenizer=parts.chat_tokenizer(),
        connectors=LTX2TextConnectors(caption_channels=32, text_proj_in_factor=3, **connectors),
        transformer=d.LTX2VideoTransformer3DModel(
            cross_attention_dim=24, caption_channels=32, num_layers=2, **video, **audio
        ),
        vocoder=LTX2Vocoder(in_channels=16, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
    )


def hunyuan_video(kind=d.HunyuanVideo15Pipeline, **more):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "num_refiner_layers": 1}
    widths = {"text_embed_dim": 32, "text_embed_2_dim": 32, "image_embed_dim": 16, "rope_axes_dim": parts.AXES}
    language = t.Qwen2_5_VLTextConfig(**parts._multimodal(3))
    return kind(
        text_encoder=t.Qwen2_5_VLTextModel(language),
        tokenizer=parts.chat_tokenizer(),
        transformer=d.HunyuanVideo15Transformer3DModel(9, 4, target_size=64, **sizes, **widths),
        vae=d.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(32,) * 5, layers_per_block=1),
        scheduler=parts.flow(shift=5),
        guider=d.ClassifierFreeGuidance(4),
        **parts.t5("_2"),
        **more,
    )


def hunyuan_video_from_picture():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = t.SiglipVisionModel(t.SiglipVisionConfig(image_size=32, patch_size=8, **sizes))
    processor = t.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    return hunyuan_video(d.HunyuanVideo15ImageToVideoPipeline, image_encoder=encoder, feature_extractor=processor)


MAKERS = {
    "wan": wan,
    "wan_from_picture": lambda: wan(d.WanImageToVideoPipeline, in_channels=12),
    "ltx2": ltx2,
    "hunyuan_video": hunyuan_video,
    "hunyuan_video_from_picture": hunyuan_video_from_picture,
}


def saved_video_pipeline(make, folder):
    """Returns it as diffusers loads it again."""
    torch.manual_seed(0)
    pipeline = make()
    for name, part in pipeline.components.items():
        if name.startswith("transformer"):
            parts.liven(part)
    pipeline.save_pretrained(folder)
    loaded = d.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def reference(pipeline, seed, **arguments):
    """diffusers' frames as pictures, and its whole output."""
    output = pipeline(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")
    return [Image.fromarray((frame * 255).round().astype(np.uint8)) for frame in output.frames[0]], output


def frames_in(data):
    if data[4:8] != b"ftyp":
        return [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def sound_in(data):
    """[channels, samples], and their rate."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate
