"""A model's files, in a folder or on the Hugging Face hub. Hub files are fetched one by one, when asked for."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from baton.config.hub import Header, HubRepo, HubUnreachable, is_offline
from baton.config.single_files import ALL, infer_base, is_file, is_gguf, split_file
from baton.errors import BatonError, explain, not_found, unusable

MINIATURE = Path(__file__).parents[1] / "miniature"
INDEX = "model_index.json"  # marks diffusers' layout, which has a folder for each part
MODULAR_INDEX = "modular_model_index.json"  # the same for a Modular pipeline, whose parts may be in other repos
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = ("vocab.json", "merges.txt", "spiece.model", "tokenizer.model")  # read when there is no tokenizer.json
_NO_WEIGHTS = re.compile("scheduler|tokenizer|processor|feature_extractor|guider")  # in a component's name
LANGUAGE_MODEL = "model"  # what `--component` calls the one network of a language model

Schema = TypeVar("Schema", bound=BaseModel)


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise unusable(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` in its clone")


class Checkpoint:
    def __init__(
        self,
        name: str | None,
        kind: str = "model",
        config_file: str | None = None,
        revision: str | None = None,
        replacements: Mapping[str, str] | None = None,
    ) -> None:
        """`name` is a folder, a hub name, a single file, or None for the bundled miniature.

        `config_file` is a file that it must have. `revision` is a branch, a tag or a commit on the hub.
        `replacements` has the source of each component that `--component` gives.
        """
        self.replacements = dict(replacements or {})
        self.name = str(MINIATURE) if name is None else name
        self.family: str | None = None  # the name of the family that is to serve it. None is the one that fits best
        self.file_revision: str | None = None  # of the repo that a single file is in
        if kind == "model" and is_file(self.name):
            self._open_base(self.name, revision)
        else:
            self._open(kind, config_file, revision)
        self._check_replacements()

    def _open_base(self, file: str, revision: str | None) -> None:
        """A single file is the same as its base, with every network that it has replaced."""
        self.replacements, self.file_revision = {ALL: file} | self.replacements, revision
        self.name = _base_of(file, revision)
        try:
            self._open("model", None, None)
        except BatonError as error:
            advice = f"That is the base of {file!r}; for another, serve BASE --component all=FILE"
            raise BatonError(error.code, f"{error}. {advice}") from error

    def _open(self, kind: str, config_file: str | None, revision: str | None) -> None:
        self._title = f"{kind} {self.name!r}"
        self._folder = Path(os.path.expanduser(self.name))
        self._is_local = self._folder.is_dir()
        self._repo: HubRepo | None = None  # None when all the files are in `_folder`
        if not self.name or not (self._is_local or HUB_NAME.fullmatch(self.name)):
            raise not_found(f"{self._title}: no such folder")
        if self._is_local:
            if revision:
                raise unusable(f"revision: would do nothing, since {self._title} is a folder and not a hub name")
        elif is_offline():  # the libraries then fail on a hub name whenever an optional file is absent
            self._folder = HubRepo(self.name, kind, revision).cached_folder()
            self._title += ", as the hub's cache holds it with HF_HUB_OFFLINE set,"
        else:
            self._repo = HubRepo(self.name, kind, revision)
        config = self.file(config_file) if config_file else self._model_config()
        self.index_file = config.name
        self.has_parts = config.name in (INDEX, MODULAR_INDEX)
        if self._repo:
            snapshot = config.parents[(config_file or "").count("/")]
            self._repo = replace(self._repo, revision=snapshot.name)  # the commit, so that the files belong together

    def _check_replacements(self) -> None:
        for name, source in self.replacements.items():
            networks = [own for own in self.components if not _NO_WEIGHTS.search(own)] if self.has_parts else []
            known = [*networks, ALL] if self.has_parts else [LANGUAGE_MODEL]
            if name not in known:
                raise unusable(f"components: model {self.name!r} has no network {name!r}; it has {', '.join(known)}")
            if name == ALL and (is_gguf(source) or not is_file(source)):
                raise unusable(f"components: {ALL} takes one safetensors file, and {source!r} is none")
            if name == LANGUAGE_MODEL and not is_file(source):
                raise unusable(f"components: {name} takes one file; to serve the folder {source!r}, give it as MODEL")

    def _model_config(self) -> Path:
        """Finds config.json or else one of diffusers' indexes.

        All are tried whatever the error: with no connection, the hub's client cannot tell a file that does not exist
        from one that was never fetched.
        """
        config, failure = None, None
        try:
            config = self.find("config.json")
            if config and b'"architectures"' in config.read_bytes():
                return config
        except BatonError as error:
            failure = error
        for index in (INDEX, MODULAR_INDEX):
            try:
                if found := self.find(index):
                    return found
            except BatonError as error:
                failure = failure or error
        if config is None:
            raise failure or self.missing("config.json")
        return config

    @property
    def folder(self) -> Path | None:
        return self._folder if self._is_local else None

    @property
    def source(self) -> dict[str, Any]:
        """The arguments with which a `from_pretrained` reads these same files, and runs no code of the model's."""
        path, revision = (self.name, self._repo.revision) if self._repo else (str(self._folder), None)
        return {"pretrained_model_name_or_path": path, "revision": revision, "trust_remote_code": False}

    def find(self, filename: str) -> Path | None:
        path = self._repo.download(filename) if self._repo else self._folder / filename
        if path is None or not path.is_file():
            return None
        refuse_lfs_pointer(path)
        return path

    def file(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def header(self, filename: str) -> Header | None:
        """What a safetensors file holds, with no download of its weights. None if there is no such file."""
        if self._repo and not self._repo.is_cached(filename) and (header := self._repo.header(filename)):
            return header
        path = self.find(filename)  # the hub's cache then also records a file that does not exist
        return read_header(path) if path else None

    def describe(self, filename: str) -> str:
        """Names a file or a folder in a message."""
        return str((Path(self.name) if self._repo else self._folder) / filename)

    def missing(self, what: str) -> BatonError:
        return not_found(f"{self._title} has no {what}")

    def json(self, filename: str) -> Any:
        path = self.file(filename)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise unusable(f"{path} cannot be read as JSON: {error}") from error

    def parse(self, filename: str, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.json(filename))
        except ValidationError as error:
            raise explain(self.file(filename), error) from error

    @cached_property
    def components(self) -> dict[str, tuple[str, str]]:
        """The library and the class of each part of a checkpoint in diffusers' layout."""
        found = {}
        for name, entry in self.json(self.index_file).items():
            if not isinstance(entry, list) or name.startswith("_"):
                continue
            if _source_of(entry).get("pretrained_model_name_or_path") and not all(entry[:2]):
                entry = entry[2].get("type_hint") or []  # the pipeline was saved before its parts were loaded
            if len(entry) > 1 and all(isinstance(word, str) and word for word in entry[:2]):
                found[name] = entry[0], entry[1]
        return found

    def locate(self, component: str) -> tuple["Checkpoint", str]:
        """Returns the checkpoint and the subfolder that hold a component. A Modular index may name another repo."""
        source = _source_of(self.json(self.index_file)[component])
        repo, folder = source.get("pretrained_model_name_or_path"), source.get("subfolder") or ""
        if not repo or (self._is_local and (self._folder / component).is_dir()):
            return self, component
        if repo == self.name:
            return self, folder
        return Checkpoint(
            repo, component, config_file=_config_in(component, folder), revision=source.get("revision")
        ), folder

    def component_file(self, component: str, filename: str) -> str:
        """Returns the name of a component's file.

        It is in the component's folder or, in diffusers' oldest checkpoints, beside model_index.json.
        """
        try:
            self.file(f"{component}/{filename}")
        except BatonError:
            with suppress(BatonError):
                self.file(filename)
                return filename
            raise
        return f"{component}/{filename}"

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal in two processes when they agree on the network's shape and on the token ids."""
        if self.has_parts:
            networks = [name for name in sorted(self.components) if re.search("encoder|transformer|unet|vae", name)]
            parts = [
                name
                for name in ("scheduler", *networks)
                if name in self.components and self.locate(name) == (self, name)
            ]
            configs = (self.component_file(name, _config_in(name, "")) for name in parts)
            content = [self.json(self.index_file), *map(self.json, configs)]
        else:
            content = [self.json("config.json"), self.find("tokenizer.json") and self.json("tokenizer.json")]
        return _hash(content)

    @cached_property
    def tokenizers_id(self) -> str:
        """A hash of the tokenizers in diffusers' layout, which `fingerprint` leaves out. Empty if one is not here."""
        parts = self.components if self.has_parts else {}
        folders = [name for name in parts if name.startswith("tokenizer") or name == "processor"]
        try:
            content = {folder: self._tokenizer_files(folder) for folder in folders}
        except HubUnreachable:
            return ""  # with the hub out of reach, the files that are in its cache may still do
        return _hash(content) if content and all(content.values()) else ""

    def _tokenizer_files(self, folder: str) -> dict[str, Any]:
        """Their contents, in a form that indentation and line ends do not change."""
        vocabulary = ("tokenizer.json",) if self.find(f"{folder}/tokenizer.json") else _VOCABULARIES
        content = {}
        for name in (*vocabulary, *_TOKENIZER_SETTINGS):
            if not (path := self.find(f"{folder}/{name}")):
                continue
            if name.endswith(".json"):
                content[name] = self.json(f"{folder}/{name}")
            else:
                content[name] = hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()
        return content


def read_header(path: Path) -> Header:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (own.get_dtype(), own.get_shape()) for name, own in slices.items()}
    except (SafetensorError, OSError) as error:
        refuse_lfs_pointer(path)
        raise unusable(f"{path} is truncated or damaged: {error}") from error


def fetch_file(source: str, kind: str, revision: str | None = None) -> Path:
    """`source` is a path or OWNER/NAME/FILE."""
    name, filename = split_file(source, kind)
    return Checkpoint(name, kind, filename, revision).file(filename)


def file_header(source: str, kind: str, revision: str | None = None) -> Header:
    """The header of the safetensors file that `fetch_file` would download."""
    name, filename = split_file(source, kind)
    repo = HubRepo(name, kind, revision)
    if os.path.isdir(name) or is_offline() or repo.is_cached(filename):
        return read_header(fetch_file(source, kind, revision))
    header = repo.header(filename)
    if header is None:
        raise not_found(f"{kind} {name!r} has no {filename}")
    return header


def _base_of(file: str, revision: str | None) -> str:
    base = None if is_gguf(file) else infer_base(file_header(file, "model", revision))
    if base is None:
        advice = "name the model that it belongs in, as in BASE --component transformer=FILE"
        raise unusable(f"model {file!r} has no configuration, and Baton cannot tell its base; {advice}")
    return base


def _source_of(entry: list[Any]) -> dict[str, Any]:
    """Where a Modular index says that a component is."""
    source = entry[2] if len(entry) > 2 and isinstance(entry[2], dict) else {}
    return {"pretrained_model_name_or_path": source.get("repo")} | source


def _config_in(component: str, folder: str) -> str:
    """A file that every component of this kind has."""
    kinds = {
        "scheduler": "scheduler_config.json",
        "tokenizer": "tokenizer_config.json",
        "processor": "tokenizer_config.json",
    }
    return posixpath.join(folder, next((file for kind, file in kinds.items() if kind in component), "config.json"))


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
