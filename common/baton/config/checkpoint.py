"""A model's files, in a folder or on the Hugging Face hub. Hub files are fetched one by one, when asked for."""

import hashlib
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import grpc
from pydantic import BaseModel, ValidationError

from baton.errors import BatonError, explain, summary, unusable

MINIATURE = Path(__file__).parents[1] / "miniature"
INDEX = "model_index.json"  # marks diffusers' layout, which has a folder for each part
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Schema = TypeVar("Schema", bound=BaseModel)


class Checkpoint:
    def __init__(
        self, name: str | None, kind: str = "model", config_file: str | None = None, revision: str | None = None
    ) -> None:
        """`name` is a folder, a hub name, or None for the bundled miniature.

        `config_file` is a file that it must have.
        """
        self.name = str(MINIATURE) if name is None else name
        self._title = f"{kind} {self.name!r}"
        self._kind = kind
        self._folder = Path(os.path.expanduser(self.name))
        self._revision = revision
        self._on_hub = not self._folder.is_dir()
        if not self.name or (self._on_hub and not _HUB_NAME.fullmatch(self.name)):
            raise BatonError(grpc.StatusCode.NOT_FOUND, f"{self._title}: no such folder")
        config = self.file(config_file) if config_file else self._model_config()
        self.has_parts = config.name == INDEX
        if self._on_hub:
            snapshot = config.parents[(config_file or "").count("/")]
            self._revision = snapshot.name  # the commit, so that all the files belong together

    def _model_config(self) -> Path:
        """Finds config.json or else model_index.json.

        Both are tried whatever the error: offline, the hub's client cannot tell a file that does not exist from one
        that was never fetched.
        """
        config, failure = None, None
        try:
            config = self.file("config.json")
            if b'"architectures"' in config.read_bytes():
                return config
        except BatonError as error:
            failure = error
        with suppress(BatonError):
            config = self.file(INDEX)
        if config is None:
            raise failure or AssertionError
        return config

    @property
    def folder(self) -> Path | None:
        return None if self._on_hub else self._folder

    @property
    def source(self) -> dict[str, Any]:
        """The arguments with which a `from_pretrained` reads these same files, and runs no code of the model's."""
        path = self.name if self._on_hub else str(self._folder)
        return {"pretrained_model_name_or_path": path, "revision": self._revision, "trust_remote_code": False}

    def find(self, filename: str) -> Path | None:
        if not self._on_hub:
            return self._folder / filename if (self._folder / filename).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import

        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"{self._title}: no such folder, and the hub has no such {self._kind} or does not let you read it"
            raise BatonError(grpc.StatusCode.NOT_FOUND, message) from error
        except Exception as error:  # the HTTP client's errors have no common base with the library's
            if not isinstance(try_to_load_from_cache(self.name, filename, revision=self._revision), str | None):
                return None  # the hub's cache records that it does not exist
            message = f"{self._title}: no such folder, and fetching {filename} from the hub failed: {summary(error)}"
            raise BatonError(grpc.StatusCode.UNAVAILABLE, message) from error

    def file(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise BatonError(grpc.StatusCode.NOT_FOUND, f"{self._title} has no {filename}")
        return path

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
        pairs = {name: entry for name, entry in self.json(INDEX).items() if isinstance(entry, list) and name[0] != "_"}
        return {name: (entry[0], entry[1]) for name, entry in pairs.items() if len(entry) > 1 and all(entry[:2])}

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
            index = self.json(INDEX)
            networks = [name for name in sorted(self.components) if re.search("encoder|transformer|unet|vae", name)]
            content = [
                index,
                self.json(self.component_file("scheduler", "scheduler_config.json")),
                *(self.json(self.component_file(name, "config.json")) for name in networks),
            ]
        else:
            content = [self.json("config.json"), self.find("tokenizer.json") and self.json("tokenizer.json")]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
