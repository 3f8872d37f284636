"""What a request that draws does with its pictures: its task, the size to draw, and the pixels to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from baton.config.limits import MAX_REQUEST_PIXELS
from baton.config.strength import first_step
from baton.errors import invalid
from baton.rpc.tensors import RawTensor, to_message
from baton.v1.stage_pb2 import DitWork, Overlay, Redrawing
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

    def redraw(self, request: Request, dit: DitWork, default_strength: float) -> tuple[str, ...]:
        """Has a hand-written family's `dit` start from the picture, at its one size. Returns notices."""
        [picture], size = self.images, (dit.sizes[0].width, dit.sizes[0].height)
        strength = request.options.get("strength", default_strength)
        first_step(dit.steps, strength)
        mask = as_tensor(self.mask, size) if self.mask else None
        redrawing = Redrawing(pixels=as_tensor(picture, size), mask=mask, strength=strength)
        redrawing.cache_salt = request.cache_salt
        dit.redrawing.CopyFrom(redrawing)
        notices = list(self.notices)
        if "strength" not in request.options and strength < 1:
            notices.append(f"The picture is redrawn at the default strength, {strength}. A higher one changes it more.")
        if overlay := self.overlay(request):
            dit.overlay.CopyFrom(overlay)
        elif not request.size and size != picture.size:
            notices.append("The picture has {}x{} pixels, and is redrawn at {}x{}.".format(*picture.size, *size))
        return tuple(notices)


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

    def read_to_redraw(self, request: Request) -> Pictures:
        """Like `read`, for a hand-written family's redraw or inpaint."""
        if len(request.images) > 1:
            raise invalid("images", f"has {len(request.images)} pictures, and this model redraws one")
        if request.latents_shape:
            problem = "cannot go with a picture to redraw, since the latents then start from that picture"
            raise invalid("additional_information.latents", problem)
        return self.read(request)

    def remember(self, request: Request) -> None:
        """Keeps the pictures that come with a uuid, for a request that has another use for them."""
        named = {field: image for field, image in request.images.items() if image.uuid and image.data}
        self._recent.get_all(named, request.cache_salt)


def fitted(size: Size, max_pixels: int, multiple: int) -> Size:
    """The size at which to draw a picture again: its own, or less if it is large, with sides that the model takes."""
    shrink = min(1, math.sqrt(max_pixels / math.prod(size)))
    width, height = (max(multiple, int(side * shrink) // multiple * multiple) for side in size)
    return width, height


def as_tensor(picture: Image.Image, size: Size | None = None) -> Tensor:
    """Scales as diffusers' image processor does, and returns uint8 [height, width], with channels if it has colour."""
    return to_message(RawTensor.of(np.asarray(picture.resize(size or picture.size, Image.Resampling.LANCZOS))))
