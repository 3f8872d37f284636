"""Turns the Python client's options into messages. Only the options that need numpy or pydantic import them."""

import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import PIL.Image
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import ListValue

from baton.client.events import Image
from baton.client.orientation import upright
from baton.config.limits import MAX_IMAGE_BYTES, MODES
from baton.config.options import EmbedOptions, ImageData, Options, TypedCacheConfig
from baton.errors import invalid
from baton.rpc.channels import HEADER_VALUE, TRACE_HEADERS
from baton.v1 import gateway_pb2 as pb
from baton.v1.tensor_pb2 import Tensor

Message = TypeVar("Message", pb.GenerateRequest, pb.EmbedRequest)


def build_request(prompt: str, options: Options) -> pb.GenerateRequest:
    fields: dict[str, Any] = {"prompt": prompt, **options}
    if isinstance(config := options.get("cache_config"), TypedCacheConfig):
        from baton.config.step_caches import backend_name

        if backend_name(named := options.get("cache_backend") or config.backend) != config.backend:
            raise invalid("cache_config", f"is for {config.backend}, and cache_backend is {named}")
        fields |= {"cache_backend": config.backend, "cache_config": config.model_dump(exclude_unset=True)}
    if isinstance(negative := options.get("negative_prompt"), str) and not negative:
        fields["empty_negative_prompt"] = True  # the field itself has no presence
    return _fill(pb.GenerateRequest(), fields, Options)


def build_embed_request(inputs: str | Sequence[str | Sequence[int]], options: EmbedOptions) -> pb.EmbedRequest:
    return _fill(pb.EmbedRequest(), {"inputs": inputs, **options}, EmbedOptions)


def metadata_of(options: Options | EmbedOptions) -> tuple[tuple[str, str], ...]:
    headers = {name.lower(): value for name, value in (options.get("trace_headers") or {}).items()}
    for name, value in headers.items():
        if name not in TRACE_HEADERS:
            raise invalid("trace_headers", f"unknown header {name[:40]!r}; the headers are {', '.join(TRACE_HEADERS)}")
        if not (isinstance(value, str) and HEADER_VALUE.fullmatch(value)):
            raise invalid("trace_headers", f"{name} must be at most 4096 printable ASCII characters")
    return tuple(headers.items())


def _fill(message: Message, fields: dict[str, Any], options: type) -> Message:
    fields.pop("trace_headers", None)
    for name, value in fields.items():
        if name not in message.DESCRIPTOR.fields_by_name:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(options.__annotations__)}")
        if value is None:
            continue
        try:
            message.MergeFrom(type(message)(**{name: _CONVERSIONS[name](value) if name in _CONVERSIONS else value}))
        except UnicodeError as error:
            raise invalid(name, "is not valid Unicode") from error
        except (TypeError, ValueError, AttributeError, OverflowError, RecursionError, DecodeError) as error:
            raise invalid(name, f"is out of range or of the wrong type: {value!r:.60}") from error
    return message


def _mode(given: str) -> int:
    if (name := given.strip().lower()) not in MODES:
        raise invalid("mode", f"must be one of {', '.join(MODES)}, got {given[:40]!r}")
    return MODES[name]


def _listed(value: Any) -> list[Any]:
    """Wraps a single value in a list. A string, a path or a mapping counts as one value."""
    return [value] if isinstance(value, str | bytes | os.PathLike | Image | PIL.Image.Image | Mapping) else list(value)


def _ids(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _tensor(field: str, value: Any) -> Tensor:
    import numpy as np

    from baton.rpc.tensors import ITEM_BYTES, RawTensor, to_message

    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # numpy has no bfloat16
        data = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        raw = RawTensor(str(value.dtype).removeprefix("torch."), tuple(value.shape), data)
    elif isinstance(value, np.ndarray):
        raw = (
            RawTensor.of(value)
            if value.dtype.name in ITEM_BYTES
            else RawTensor(value.dtype.name, (), np.empty(0, np.uint8))
        )
    else:
        raise invalid(field, f"must be a numpy array or a torch tensor, got {type(value).__name__}")
    if raw.dtype not in ITEM_BYTES:
        raise invalid(field, f"has the dtype {raw.dtype}; the dtypes are {', '.join(ITEM_BYTES)}")
    return to_message(raw)


def _information(key: str, value: Any) -> pb.Information:
    import numpy as np

    field = f"additional_information.{key}"
    if isinstance(value, list | tuple):
        entries = ListValue()
        entries.extend([entry.item() if isinstance(entry, np.generic) else entry for entry in value])
        return pb.Information(list=entries)
    if not hasattr(value, "shape") or isinstance(value, np.generic):
        raise invalid(field, f"must be a tensor or a list, got {type(value).__name__}")
    return pb.Information(tensor=_tensor(field, value))


def _as_png(image: PIL.Image.Image, field: str) -> bytes:
    from baton.client.colour import to_srgb

    try:
        picture = upright(image)
        if picture.mode in ("CMYK", "YCbCr", "HSV", "LAB"):  # which a PNG cannot hold
            picture = to_srgb(picture)
        file = io.BytesIO()
        picture.save(file, "png", compress_level=1)
    except OSError as error:
        raise invalid(field, f"a Pillow image cannot be written as PNG: {error}") from error
    return file.getvalue()


def image_file(image: ImageData, field: str = "images") -> bytes:
    if isinstance(image, PIL.Image.Image):
        return _as_png(image, field)
    if not isinstance(image, str | os.PathLike):
        return image.data if isinstance(image, Image) else image
    try:
        with Path(image).open("rb") as opened:
            data = opened.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise invalid(field, f"cannot read {os.fspath(image)[:200]}: {error.strerror}") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise invalid(field, f"{image} has more than the limit of {MAX_IMAGE_BYTES} bytes")
    return data


def _image(image: Any, field: str) -> dict[str, Any]:
    entry = dict(image) if isinstance(image, Mapping) else {"data": image}
    return entry | {"data": image_file(entry.get("data") or b"", field)}


def _images(images: Any) -> list[dict[str, Any]]:
    return [_image(image, "images") for image in _listed(images)]


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "mode": _mode,
    "stop": _listed,
    "outputs": _listed,
    "cache_config": dict,
    "solver_config": dict,
    "images": _images,
    "mask": lambda mask: _image(mask, "mask"),
    "control": lambda pictures: {name: _image(picture, f"control.{name:.64}") for name, picture in pictures.items()},
    "options": dict,
    "messages": lambda messages: [{**turn, "images": _images(turn.get("images") or [])} for turn in messages],
    "prompt_token_ids": _ids,
    "prompt_embeds": lambda value: _tensor("prompt_embeds", value),
    "additional_information": lambda values: {key: _information(key, value) for key, value in values.items()},
    "adapters": lambda chosen: [{"name": one} if isinstance(one, str) else dict(one) for one in _listed(chosen)],
    "inputs": lambda inputs: [{"text": x} if isinstance(x, str) else {"token_ids": _ids(x)} for x in _listed(inputs)],
}
