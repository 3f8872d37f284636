"""Finds the file of an adapter for a model in diffusers' layout."""

import os
from pathlib import Path

from baton.config.checkpoint import HUB_NAME, Checkpoint
from baton.config.hub import HubRepo, HubUnreachable
from baton.config.single_files import PICKLES
from baton.errors import not_found, unusable

_USUAL, _PEFT = "pytorch_lora_weights.safetensors", "adapter_model.safetensors"
_PEFT_CONFIG = "adapter_config.json"


def find_lora(source: str) -> tuple[Path, Path | None]:
    """Returns the weights of a file, a folder, OWNER/NAME or OWNER/NAME/FILE, and PEFT's settings if it has them."""
    name, filename = _split(source)
    if Path(filename).suffix.lower() in PICKLES:
        raise unusable(f"adapter {source!r} is a pickle, and Baton reads only safetensors")
    files = Checkpoint(name, "adapter", filename)
    is_peft = Path(filename).name == _PEFT
    return files.file(filename), files.find(filename.removesuffix(_PEFT) + _PEFT_CONFIG) if is_peft else None


def _split(source: str) -> tuple[str, str]:
    """Returns the folder or the hub name, and the file's name in it."""
    local = Path(os.path.expanduser(source))
    if local.is_file():
        return str(local.parent), local.name
    if local.is_dir():
        return source, _choose(source, [path.name for path in local.iterdir()])
    if HUB_NAME.fullmatch(source) and not source.endswith(".safetensors"):
        return source, _choose_on_hub(source)
    *repo, filename = source.split("/", 2)
    if len(repo) == 2 and HUB_NAME.fullmatch("/".join(repo)) and filename.endswith(".safetensors"):
        return "/".join(repo), filename
    raise not_found(f"adapter {source!r}: no such file or folder")


def _choose_on_hub(name: str) -> str:
    try:
        return _choose(name, HubRepo(name, "adapter").filenames())
    except HubUnreachable:
        return _USUAL  # the hub's cache may have it


def _choose(source: str, filenames: list[str]) -> str:
    found = sorted(name for name in filenames if name.lower().endswith(".safetensors") and not name.startswith("."))
    found = [name for name in found if "/" not in name] or found  # trainers keep their earlier states in folders
    for usual in (_USUAL, _PEFT):
        if usual in found:
            return usual
    if not found:
        raise not_found(f"adapter {source!r} has no .safetensors file")
    if len(found) > 1:
        raise unusable(f"adapter {source!r} has {len(found)} files, so name one, as in {source}/{found[0]}")
    return found[0]
