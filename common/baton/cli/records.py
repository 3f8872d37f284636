"""What the command line writes down about a result: as JSON, and inside a PNG."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any

from baton.client.events import Image, Result, metadata_to_keep
from baton.config.options import names_in

_VERSION = 1
_NOT_SETTINGS = ("prompt", *names_in("routing"))
_NEVER_SET = ("outputs", "resume_token", "resumable_s")  # by the command line's options
_TEXTS = ("system", "negative_prompt", "messages", "options", "stop")  # the settings that may hold a user's words


def settings_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options to record.

    An image becomes its hash, since its path may be private and its file may change.
    """

    def plain(value: Any) -> Any:
        match value:
            case bytes():
                return f"sha256:{hashlib.sha256(value).hexdigest()}"
            case dict():
                return {key: plain(inner) for key, inner in value.items() if inner is not None}
            case list():
                return list(map(plain, value))
        return value

    return plain({name: value for name, value in options.items() if name not in _NOT_SETTINGS})


def summary(result: Result, paths: list[str]) -> dict[str, Any]:
    size: dict[str, float] = {}
    if result.images:
        size = {"width": result.images[0].width, "height": result.images[0].height}
    if result.images and result.images[0].frames:
        size |= {"frames": result.images[0].frames, "fps": result.images[0].fps}
    fields = dataclasses.asdict(dataclasses.replace(result, images=[]))
    return (
        {name: value for name, value in fields.items() if name not in (*_NEVER_SET, "prompt_is_private")}
        | {"images": paths}
        | size
    )


def to_save(asked: dict[str, Any], result: Result) -> dict[str, Any]:
    """`asked` has the prompt, the settings and what was served. The server may want the user's words left out."""
    if not result.prompt_is_private:
        return asked
    return asked | {"prompt": "", "settings": {key: own for key, own in asked["settings"].items() if key not in _TEXTS}}


def with_metadata(image: Image, asked: dict[str, Any], result: Result, index: int) -> bytes:
    """Returns the image's file. A PNG gets text chunks that say how it was made."""
    if image.mime_type != "image/png" or image.frames:
        return image.data
    used = {"size": f"{image.width}x{image.height}", "steps": result.steps.total}
    used["cache_backend"] = result.step_cache.backend if result.step_cache else "none"
    facts = {"version": _VERSION, "seed": result.seed, "index": index} | to_save(asked, result)
    text = "" if result.prompt_is_private else result.text
    info = metadata_to_keep(picture := image.to_pil())["pnginfo"]
    if not result.prompt_is_private:
        info.add_itxt("Description", asked["prompt"])
    info.add_itxt("baton", json.dumps(facts | {"used": used, "text": text}, ensure_ascii=False))
    picture.save(file := io.BytesIO(), "png", pnginfo=info)
    return file.getvalue()
