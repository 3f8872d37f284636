"""What a request that draws does with its pictures: its task, the size to draw, and the pixels to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from baton.config.limits import MAX_REQUEST_PIXELS
from baton.errors import invalid
from baton.rpc.tensors import RawTensor, to_message
from baton.v1.stage_pb2 import Overlay
from baton.v1.tensor_pb2 import Tensor
from baton_gateway.planning.image_files import count_pixels
from baton_gateway.planning.input_images import InputImages
from baton_gateway.planning.masks import read_mask
from baton_gateway.planning.request import Request

Size = tuple[int, int]  # width, height
REDRAWING_TASKS = ("redraw", "inpaint")  # they start from the picture. In "edit" the model only looks at it


def task_of(request: Request, tasks: Sequence[str]) -> tuple[str, str]:
    """Returns the task that the request asks for, ControlNets aside, and the field that says so."""
    if "mask" in request.options:
        return "inpaint", "mask"
    if "strength" in request.options:
        return "redraw", "strength"
    if request.has_images:
        return "redraw" if "redraw" in tasks and "edit" not in tasks else "edit", "images"
    return "image", "images"


@dataclass(frozen=True)
class Pictures:
    images: list[Image.Image]
    mask: Image.Image | None  # grey, of the one image's size. 255 is redrawn
    control: dict[str, Image.Image]  # by ControlNet

    @property
    def notices(self) -> tuple[str, ...]:
        is_empty = self.mask and not self.mask.getbbox()
        return ("The mask has no white, so it marks nothing to redraw.",) if is_empty else ()

    def overlay(self, request: Request) -> Overlay | None:
        """The input at its own size, or at the request's if it gives another."""
        if not self.mask or not request.options.get("keep_unmasked", True):
            return None
        size = request.size or self.mask.size
        return Overlay(pixels=as_tensor(self.images[0], size), mask=as_tensor(self.mask, size))


class PictureReader:
    """Decodes a request's pictures at their full size. It is thread-safe."""

    def __init__(self) -> None:
        self._recent = InputImages(lambda picture: [picture])

    def read(self, request: Request) -> Pictures:
        if (pixels := count_pixels(request.files)) > MAX_REQUEST_PIXELS:
            raise invalid("images", f"have {pixels} pixels together; the limit is {MAX_REQUEST_PIXELS}")

        def picture(field: str) -> Image.Image:
            found = self._recent.get(field, request.files[field], request.cache_salt)
            return Image.fromarray(found.views[0].to_array())

        images, mask = [picture(field) for field in request.images], None
        if "mask" in request.options:
            mask = read_mask(request.options["mask"], images[0].size, request.template.mask_by_alpha)
        control = {name: picture(f"control.{name[:64]}") for name in sorted(request.options.get("control", {}))}
        return Pictures(images, mask, control)


def fitted(size: Size, max_pixels: int, multiple: int) -> Size:
    """The size at which to draw a picture again: its own, or less if it is large, with sides that the model takes."""
    shrink = min(1, math.sqrt(max_pixels / math.prod(size)))
    width, height = (max(multiple, int(side * shrink) // multiple * multiple) for side in size)
    return width, height


def as_tensor(picture: Image.Image, size: Size | None = None) -> Tensor:
    """Scales as diffusers' image processor does, and returns uint8 [height, width], with channels if it has colour."""
    return to_message(RawTensor.of(np.asarray(picture.resize(size or picture.size, Image.Resampling.LANCZOS))))
