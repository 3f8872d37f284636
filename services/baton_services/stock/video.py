"""A pipeline's video, and its frames in pieces.

A pipeline decodes all its frames at once, and then copies them twice as floats. So its call of the autoencoder gets a
tiny stand-in, and the real decoding comes later, off the engine thread or in a stage of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, WanCausalConv3d, unpatchify
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor

from baton_services.stock.networks import NetworkCall, cloned

VAE = "vae"
_USUAL_FRAMES, _USUAL_FPS = 121, 24
_FPS = {"Wan": 16, "CogVideoX": 8, "Mochi": 30}  # by the start of the class's name, where it has no argument for it
# [1, 3, 2 frames, 4, 6]. It shows whether a pipeline does more to its frames than to bring them from [-1, 1] to [0, 1].
_STAND_IN = torch.arange(-72, 72).view(1, 3, 2, 4, 6) / 128


@dataclass(frozen=True)
class Video:
    decoding: tuple[tuple[Any, ...], dict[str, Any]] | None  # the arguments of the autoencoder's `decode`
    pixels: Tensor | None  # or else [3, frames, height, width] in [-1, 1]
    sound: Tensor | None  # [channels, samples]
    sample_rate: int


class AlteredFrames(ValueError):
    def __init__(self) -> None:
        super().__init__("the pipeline changes its frames after it has decoded them")


class DeferredDecoding:
    def __init__(self) -> None:
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def takes(self, call: NetworkCall) -> bool:
        return (call.network, call.method) == (VAE, "decode")

    def stand_in(self, call: NetworkCall) -> Any:
        self.calls.append(cloned((call.args, call.kwargs)))
        pixels = _STAND_IN.to(call.args[0])
        return DecoderOutput(pixels) if call.kwargs.get("return_dict", True) else (pixels,)


def video_of(pipeline: Any, output: Any, deferred: DeferredDecoding | None) -> Video:
    """`output` has its frames as NumPy's [videos, frames, height, width, 3] in [0, 1]."""
    pixels = torch.as_tensor(output[0][0]).float().permute(3, 0, 1, 2).mul_(2).sub_(1)
    sound, sample_rate = getattr(output, "audio", None), 0
    if sound is not None:
        sound, sample_rate = sound[0].float().cpu(), pipeline.vocoder.config.output_sampling_rate
    if deferred is None:
        return Video(None, pixels, sound, sample_rate)
    if len(deferred.calls) != 1 or not torch.equal(pixels, _STAND_IN[0]):
        raise AlteredFrames
    return Video(deferred.calls[0], None, sound, sample_rate)


def decodes_in_pieces(vae: Any) -> bool:
    """Wan's decoder is causal, and keeps what it needs of earlier frames. The others' look at all the frames."""
    return type(vae) is AutoencoderKLWan


def wan_pieces(vae: Any, latents: Tensor) -> Iterator[Tensor]:
    """Yields [3, frames, height, width] for each frame of the latents. Its state is its own, so it needs no lock."""
    state = [None] * sum(isinstance(layer, WanCausalConv3d) for layer in vae.decoder.modules())
    for index, frame in enumerate(latents.split(1, dim=2)):
        pixels = vae.decoder(vae.post_quant_conv(frame), feat_cache=state, feat_idx=[0], first_chunk=index == 0)
        yield (unpatchify(pixels, vae.config.patch_size) if vae.config.patch_size else pixels)[0]


def frame_multiple(pipeline: Any) -> int:
    """A video has one frame more than a multiple of this."""
    scales = (getattr(pipeline, name, None) for name in ("vae_scale_factor_temporal", "vae_temporal_compression_ratio"))
    return next((scale for scale in scales if isinstance(scale, int)), 1)


def default_frames(sibling: Any) -> int:
    return sibling.default("frames") or _USUAL_FRAMES


def default_fps(pipeline: Any, sibling: Any) -> float:
    if pipeline.config.get("expand_timesteps"):  # Wan 2.2's TI2V
        return _USUAL_FPS
    usual = next((fps for start, fps in _FPS.items() if sibling.name.startswith(start)), _USUAL_FPS)
    return sibling.default("fps") or usual
