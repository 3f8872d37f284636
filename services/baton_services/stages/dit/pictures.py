"""From latents to image files, on other threads than the one that denoises."""

import asyncio
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import PIL.Image
import torch
from torch import Tensor

from baton.config.limits import parse_format
from baton.errors import BatonError
from baton.rpc.tensors import CHUNK_BYTES
from baton.v1.gateway_pb2 import ImageChunk, Preview
from baton.v1.stage_pb2 import DitWork
from baton_services.models.interfaces import DitModel
from baton_services.runtime.device import CoreShare, use
from baton_services.stages.dit.job import PreviewLatents
from baton_services.stages.dit.tiles import decode_in_tiles

_PREVIEW_SIDE, _PREVIEW_QUALITY = 512, 80


@torch.inference_mode()
def decode(model: DitModel, latents: Tensor, tile: int | None = None) -> PIL.Image.Image:
    tile = tile or model.tile
    pixels = decode_in_tiles(model.decode, latents, model.latent_shape(tile, tile)[1])
    if not pixels.isfinite().all():
        raise BatonError(grpc.StatusCode.INTERNAL, "the image's values are not finite")
    levels = (pixels / 2 + 0.5).clamp(0, 1).mul(255).round().byte()
    return PIL.Image.fromarray(levels.permute(1, 2, 0).cpu().numpy())


def encode(picture: PIL.Image.Image, kind: str = "png", quality: int = 0) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **({} if kind == "png" else {"quality": quality}))
    return file.getvalue()


def image_chunks(file: ImageChunk) -> Iterator[ImageChunk]:
    data = file.data
    for start in range(0, len(data), CHUNK_BYTES):
        end = start + CHUNK_BYTES
        yield ImageChunk(
            data=data[start:end], last=end >= len(data), mime_type=file.mime_type, width=file.width, height=file.height
        )


class PictureEncoder:
    def __init__(self, model: DitModel, tile: int, cores: CoreShare) -> None:
        self._model = model
        self._tile = tile
        self._cores = cores
        self._decoder = ThreadPoolExecutor(1, "decoder", use, (model.device,))  # one, since activations are large

    async def file(self, latents: Tensor, work: DitWork) -> ImageChunk:
        """The whole file, which may be too large for one message."""
        picture, kind = await self._picture(latents), parse_format(work.format)
        data = await asyncio.to_thread(encode, picture, kind, work.quality)
        return ImageChunk(data=data, mime_type=f"image/{kind}", width=picture.width, height=picture.height)

    async def preview(self, draft: PreviewLatents) -> Preview:
        picture = await self._picture(draft.latents)
        await asyncio.to_thread(picture.thumbnail, (_PREVIEW_SIDE, _PREVIEW_SIDE))
        data, (width, height) = await asyncio.to_thread(encode, picture, "jpeg", _PREVIEW_QUALITY), picture.size
        return Preview(
            data=data, mime_type="image/jpeg", width=width, height=height, index=draft.index, step=draft.step
        )

    async def _picture(self, latents: Tensor) -> PIL.Image.Image:
        def on_its_share_of_the_cores() -> PIL.Image.Image:
            self._cores.claim()
            try:
                return decode(self._model, latents, self._tile)
            finally:
                self._cores.release()

        return await asyncio.get_running_loop().run_in_executor(self._decoder, on_its_share_of_the_cores)
