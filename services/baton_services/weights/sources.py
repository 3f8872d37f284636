"""Where a network's configuration and weights are: in the checkpoint, or in what `--component` puts in its place."""

import json
import os
import posixpath
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from baton.config.checkpoint import Checkpoint, fetch_file, file_header
from baton.config.single_files import ALL, is_file
from baton.errors import BatonError, unusable
from baton_services.weights import layouts
from baton_services.weights.files import WeightFiles, find_weights
from baton_services.weights.stored_tensors import Shards

# The gateway and the other networks go by these keys of the base model's configuration.
_INTERFACE = (
    *("guidance_embeds", "in_channels", "latent_channels", "z_dim", "joint_attention_dim", "cap_feat_dim"),
    *("cross_attention_dim", "model_type", "hidden_size", "d_model", "vocab_size"),
)


@dataclass(frozen=True)
class Source:
    kind: Any
    checkpoint: Checkpoint
    folder: str
    name: str = ""  # of the component
    file: str = ""  # a single file, which has the weights in the folder's place
    revision: str | None = None  # of the file's repo
    base: "Source | None" = None  # what it replaces

    def json(self, filename: str) -> Any:
        return self.checkpoint.json(posixpath.join(self.folder, filename))

    def unquantized_config(self) -> dict[str, Any]:
        """From it the libraries build ordinary layers, which then take Baton's quantized weights."""
        return {key: value for key, value in self.json("config.json").items() if key != "quantization_config"}

    @property
    def title(self) -> str:
        return self.file or self.checkpoint.describe(self.folder)

    @property
    def of_transformers(self) -> bool:
        return not self.kind.__module__.startswith("diffusers.") or issubclass(self.kind, transformers.PreTrainedModel)

    @property
    def stem(self) -> str:
        return posixpath.join(self.folder, "model" if self.of_transformers else "diffusion_pytorch_model")

    @property
    def own_settings(self) -> str:
        """The configuration, if it is not the one that the checkpoint's fingerprint covers."""
        return json.dumps(self.json("config.json"), sort_keys=True) if self.base and not self.file else ""

    def find_weights(self) -> WeightFiles | None:
        return find_weights(self.checkpoint, self.stem, index_first=not self.of_transformers)  # as its library does

    def weights(self) -> WeightFiles:
        if stored := self.find_weights():
            return stored
        raise unusable(
            f"model {self.checkpoint.name!r} has no {self.stem}.safetensors, and Baton reads no other format"
        )

    def fetch(self) -> Path:
        return fetch_file(self.file, self.name, self.revision)

    def shards(self) -> Shards:
        if self.file:
            return Shards(self.title, [(file_header(self.file, self.name, self.revision), self.fetch)])
        files = []
        for filename in sorted(set(self.weights().filenames.values())):
            if (header := self.checkpoint.header(filename)) is None:
                raise self.checkpoint.missing(filename)
            files.append((header, partial(self.checkpoint.file, filename)))
        return Shards(self.title, files)

    def without_weights(self, dtype: torch.dtype | None = None, **options: Any) -> Any:
        """Builds the network with its parameters on the meta device. Its buffers are real."""
        config = self.unquantized_config()
        options |= {"dtype": dtype} if dtype else {}
        with parameters_on_meta():
            if self.kind is transformers.AutoModelForCausalLM:
                return self.kind.from_config(transformers.AutoConfig.for_model(**config), **options).eval()
            if self.of_transformers:
                return self.kind._from_config(self.kind.config_class.from_dict(config), **options).eval()
            return self.kind.from_config(config).eval()


def replaced(base: Source, checkpoint: Checkpoint) -> Source:
    """Applies the checkpoint's replacements to one of its networks."""
    given = checkpoint.replacements.get(base.name)
    if given and is_file(given):
        return replace(base, file=given, base=base)
    if given:
        return _in_folder(base, given)
    if ALL in checkpoint.replacements and base.name in _in_whole_file(checkpoint):
        return replace(base, file=checkpoint.replacements[ALL], revision=checkpoint.file_revision, base=base)
    return base


def classes_of(checkpoint: Checkpoint) -> dict[str, str]:
    return {name: kind for name, (_, kind) in checkpoint.components.items()} if checkpoint.has_parts else {}


def _in_whole_file(checkpoint: Checkpoint) -> list[str]:
    """The components that the file has. One without prefixes is taken for the denoiser."""
    file, classes = checkpoint.replacements[ALL], classes_of(checkpoint)
    names = file_header(file, "model", checkpoint.file_revision)
    prefixes = {name: layouts.prefix_of(name, classes, names) for name in classes}
    held = {name: prefix for name, prefix in prefixes.items() if prefix or (prefix == "" and name in layouts.DENOISERS)}
    if strays := layouts.strays(names, list(held.values())):
        raise unusable(f"{file}: model {checkpoint.name!r} has no place for {min(strays)}")
    return list(held)


def _in_folder(base: Source, given: str) -> Source:
    """`given` is a folder, OWNER/NAME or OWNER/NAME/FOLDER. It holds the network, or a pipeline that has it."""
    name, folder = given, ""
    if not Path(os.path.expanduser(given)).is_dir() and given.count("/") > 1 and given[0].isalnum():
        owner, repo, folder = given.split("/", 2)
        name = f"{owner}/{repo}"
    try:
        inner = posixpath.join(folder, base.name)
        files, folder = Checkpoint(name, base.name, f"{inner}/config.json"), inner
    except BatonError:
        files = Checkpoint(name, base.name, posixpath.join(folder, "config.json"))
    source = replace(base, checkpoint=files, folder=folder, base=base)
    own, expected = source.json("config.json"), base.json("config.json")
    if own.get("_class_name", base.kind.__name__) != base.kind.__name__:
        raise unusable(f"{given} holds {own['_class_name']}, and the model's {base.name} is {base.kind.__name__}")
    for key in _INTERFACE:
        if key in own and key in expected and own[key] != expected[key]:
            raise unusable(f"{given} has {key} {own[key]}, and the model's own {base.name} has {expected[key]}")
    return source


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Within it, a new network's parameters are on the meta device, and its buffers are real."""
    return nn.modules.module.register_module_parameter_registration_hook(_to_meta)


def _to_meta(module: nn.Module, name: str, weight: Any) -> Any:
    if weight is None or weight.is_meta:  # a weight that is tied to another stays the same object
        return None
    return nn.Parameter(weight.to("meta"), requires_grad=False)
