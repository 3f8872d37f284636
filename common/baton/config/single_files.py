"""Files that hold a network or a whole pipeline, with no configuration beside them."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

from baton.config.hub import Header
from baton.errors import not_found, unusable

ALL = "all"  # as a component's name: every network that the file has
PICKLES = (".ckpt", ".pt", ".pth", ".bin")
_SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLES)
_FIRST_CONVOLUTION = "model.diffusion_model.input_blocks.0.0.weight"


def is_file(source: str) -> bool:
    path = Path(os.path.expanduser(source))
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def is_gguf(source: str | Path) -> bool:
    return Path(source).suffix.lower() == ".gguf"


def split_file(source: str, kind: str) -> tuple[str, str]:
    """Returns the folder or the hub name, and the file's name in it. `source` is a path or OWNER/NAME/FILE."""
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() in PICKLES:
        raise unusable(f"{kind} {source!r} is a pickle, which can run code as it loads; convert it to safetensors")
    if path.is_file():
        return str(path.absolute().parent), path.name
    *repo, filename = source.split("/", 2)
    if len(repo) < 2 or not repo[0][:1].isalnum() or path.parent.is_dir():
        raise not_found(f"{kind} {source!r}: no such file")
    return "/".join(repo), filename


def original_name(name: str) -> str:
    """ComfyUI saves the scales of FLUX's norms as `weight`, and diffusers knows them only as `scale`."""
    is_norm = name.endswith((".norm.query_norm.weight", ".norm.key_norm.weight"))
    return name.removesuffix("weight") + "scale" if is_norm else name


def infer_base(header: Header) -> str | None:
    """The hub repo that diffusers' `from_single_file` takes the configuration from. None if it knows none."""
    from diffusers.loaders import single_file_utils as utils  # slow to import

    tensors: Mapping[str, object] = {
        original_name(name): SimpleNamespace(shape=shape) for name, (_, shape) in header.items()
    }
    try:
        kind = utils.infer_diffusers_model_type(tensors)
    except (LookupError, ValueError, UnboundLocalError):  # the file has only some of a model's marks
        return None
    if kind == "v1" and _FIRST_CONVOLUTION not in header:  # its answer for all that it does not know
        return None
    return utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]
