"""Decodes latents and encodes image files, off the engine thread."""

import asyncio
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from torch import Tensor

from baton.client.colour import to_srgb
from baton.config.limits import parse_format
from baton.fairness.executor import FairExecutor
from baton.fairness.share import Share
from baton.rpc.tensors import CHUNK_BYTES
from baton.v1.gateway_pb2 import ImageChunk, Preview
from baton.v1.stage_pb2 import DitWork, Overlay, VideoFormat
from baton_services.backends.threads import release_threads
from baton_services.runtime.device import CoreShare, use
from baton_services.runtime.faults import not_finite
from baton_services.stages.dit.job import PreviewLatents
from baton_services.stages.dit.runner import Runner
from baton_services.transfer.tensors import picture_of

Decoded = TypeVar("Decoded")

_PREVIEW_SIDE = 512
_PREVIEW_QUALITY = 80
_FILE_THREADS = min(32, os.cpu_count() or 1)


def to_picture(pixels: Tensor) -> PIL.Image.Image:
    return PIL.Image.fromarray(to_levels(pixels))


def to_levels(pixels: Tensor) -> NDArray[np.uint8]:
    """[1 or 3, height, width], nominally in [-1, 1], to [height, width] or [height, width, 3]."""
    if not pixels.isfinite().all():
        raise not_finite()
    levels = (pixels / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return levels.permute(1, 2, 0).squeeze(2).contiguous().cpu().numpy()


def with_overlay(picture: PIL.Image.Image, overlay: Overlay) -> PIL.Image.Image:
    kept, mask = picture_of("overlay", overlay.pixels), picture_of("overlay", overlay.mask)
    drawn = picture.convert("RGB").resize(kept.size, PIL.Image.Resampling.LANCZOS)
    return PIL.Image.composite(drawn, kept, mask)


def encode(picture: PIL.Image.Image, kind: str, quality: int) -> bytes:
    file = io.BytesIO()
    if kind == "jpeg" and picture.has_transparency_data:
        picture = to_srgb(picture)
    picture.save(file, kind, **({} if kind == "png" else {"quality": quality}))
    return file.getvalue()


def image_chunks(file: ImageChunk) -> Iterator[ImageChunk]:
    data = file.data
    facts = {field.name: value for field, value in file.ListFields() if field.name != "data"}
    for start in range(0, len(data), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        yield ImageChunk(data=data[start:end], last=end >= len(data), **facts)


class PictureEncoder:
    def __init__(self, runner: Runner, cores: CoreShare) -> None:
        self._runner = runner
        self._cores = cores
        # One thread, since the decoder's activations are large.
        self._decoder = FairExecutor(1, "decoder", partial(use, runner.model.device))
        self._files = FairExecutor(_FILE_THREADS, "files")

    async def file(self, result: Any, work: DitWork, share: Share) -> ImageChunk:
        """Returns the whole file, which may be too large for one message."""
        if work.HasField("video"):
            return await self.video(result, work.video, share)
        picture = await self._picture(result, share)
        if work.HasField("overlay"):
            picture = await asyncio.to_thread(with_overlay, picture, work.overlay)
        kind = parse_format(work.format)
        data = await self._files.run(share, partial(encode, picture, kind, work.quality))
        return ImageChunk(data=data, mime_type=f"image/{kind}", width=picture.width, height=picture.height)

    async def preview(self, preview: PreviewLatents, share: Share) -> Preview:
        picture = await self._picture(preview.latents, share)
        await self._files.run(share, partial(picture.thumbnail, (_PREVIEW_SIDE, _PREVIEW_SIDE)))
        data = await self._files.run(share, partial(encode, picture, "jpeg", _PREVIEW_QUALITY))
        width, height = picture.size
        return Preview(
            data=data, mime_type="image/jpeg", width=width, height=height, index=preview.index, step=preview.step
        )

    async def video(self, video: Any, wanted: VideoFormat, share: Share) -> ImageChunk:
        runner: Any = self._runner  # only a stock pipeline's makes videos
        return await self._decoding(partial(runner.video_file, video, wanted, self._cores.mark_progress), share)

    async def _picture(self, result: Any, share: Share) -> PIL.Image.Image:
        return await self._decoding(partial(self._runner.decode, result), share)

    async def _decoding(self, call: Callable[[], Decoded], share: Share) -> Decoded:
        def with_cores() -> Decoded:
            self._cores.claim()
            try:
                return call()
            finally:
                self._cores.release()
                release_threads()

        return await self._decoder.run(share, with_cores)
