"""Writes a video's file as its frames come: MP4, animated WebP or animated PNG."""

import io
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from baton.errors import unusable
from baton.v1.gateway_pb2 import ImageChunk
from baton.v1.stage_pb2 import VideoFormat
from baton_services.runtime.faults import is_out_of_memory
from baton_services.stages.dit.pictures import to_levels
from baton_services.stages.dit.tiles import decode_within_memory
from baton_services.stock.model import StockModel
from baton_services.stock.networks import tensors_in
from baton_services.stock.video import VAE, Video, decodes_in_pieces, wan_pieces

NO_SOUND = "Only the format mp4 has sound, so the model's is left out."

# The container, the codec, its pixel format and the container's options.
_FORMATS = {
    "mp4": ("mp4", "libx264", "yuv420p", {}),
    "webp": ("webp", "libwebp_anim", "bgra", {"loop": "0"}),
    "png": ("apng", "apng", "rgb24", {"plays": "0"}),
}
_BT709 = 1
_LIMITED_RANGE = 1


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise unusable('this model makes videos, which needs PyAV; install Baton with its extra "video"') from None
    return av


def pieces_of(video: Video, model: StockModel, tile: int | None, scale: int) -> Iterator[Tensor]:
    """Yields pixels [3, some frames, height, width]. `tile` is a side in latents, and `scale` a latent's in pixels."""
    if video.decoding is None:
        assert video.pixels is not None
        yield video.pixels
        return
    (latents, *args), kwargs = video.decoding
    vae, side = model.networks[VAE], tile or max(latents.shape[-2:])
    if decodes_in_pieces(vae) and not (tile or model.offloader):
        pieces = wan_pieces(vae, latents)
        try:
            first = list(islice(pieces, 2))  # the second needs as much memory as any later one
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            yield from chain(first, pieces)
            return

    def decode(tile: Tensor) -> Tensor:
        return tensors_in(vae.decode(tile, *args, **kwargs))[0]

    with model.lock:
        whole = decode_within_memory(decode, latents[0], side, scale)
    yield whole


@torch.inference_mode()
def encode_video(
    video: Video, pieces: Iterable[Tensor], wanted: VideoFormat, on_frame: Callable[[], None]
) -> ImageChunk:
    av, file, count = import_av(), io.BytesIO(), 0
    container_name, codec, pixel_format, container_options = _FORMATS[wanted.format]
    rate = Fraction(wanted.fps).limit_denominator(1001)
    frames = (to_levels(frame.float()) for piece in pieces for frame in piece.unbind(1))
    first = next(frames)
    with av.open(file, "w", container_name, container_options=container_options) as container:
        stream = container.add_stream(codec, rate, _codec_options(wanted))
        stream.height, stream.width = first.shape[:2]
        stream.pix_fmt = pixel_format
        colours = _tag_colours(stream) if wanted.format == "mp4" else {}
        if video.sound is not None and wanted.format == "mp4":
            container.mux(_sound_packets(av, container, video.sound, video.sample_rate))
        for count, levels in enumerate(chain([first], frames), 1):
            frame = av.VideoFrame.from_ndarray(levels, "rgb24").reformat(format=pixel_format, **colours)
            frame.pts, frame.time_base = count - 1, 1 / rate
            container.mux(stream.encode(frame))
            on_frame()
        container.mux(stream.encode())
    mime_type = "video/mp4" if wanted.format == "mp4" else f"image/{wanted.format}"
    size = {"width": first.shape[1], "height": first.shape[0]}
    return ImageChunk(data=file.getvalue(), mime_type=mime_type, frames=count, fps=wanted.fps, **size)


def _codec_options(wanted: VideoFormat) -> dict[str, str]:
    if wanted.format == "mp4":  # the default quality, 90, gives x264's 17, at which few can see a loss
        return {"crf": str(round(51 - 0.38 * wanted.quality)), "preset": "veryfast"}
    return {"quality": str(wanted.quality)} if wanted.format == "webp" else {"pred": "paeth"}


def _tag_colours(stream: Any) -> dict[str, str]:
    """Without these, players guess the matrix from the size. Returns the arguments that convert a frame to them."""
    context = stream.codec_context
    context.colorspace = context.color_primaries = context.color_trc = _BT709
    context.color_range = _LIMITED_RANGE
    return {"dst_colorspace": "ITU709", "dst_color_range": "MPEG"}


def _sound_packets(av: Any, container: Any, sound: Tensor, sample_rate: int) -> list[Any]:
    layout = "stereo" if len(sound) == 2 else "mono"
    stream = container.add_stream("aac", sample_rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(sound.clamp(-1, 1).contiguous().numpy(), "fltp", layout)
    frame.sample_rate, frame.pts = sample_rate, 0
    return [*stream.encode(frame), *stream.encode()]
