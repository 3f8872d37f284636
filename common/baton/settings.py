"""Settings, and the stack file that holds them."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, ByteSize, Field, PositiveInt, ValidationError, model_validator

from baton.checkpoint import Checkpoint
from baton.errors import explain, unusable
from baton.logs import LogLevel
from baton.topology import Kind, Pipeline, Strict, resolve_pipeline

DEFAULT_PORT = 50051
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(gt=0, lt=2**60)]  # bytes, or text such as 2GiB and 500 MB
CacheType = Literal["ram", "disk"]


class EngineSettings(Strict):
    dtype: Dtype = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    threads: PositiveInt | None = None
    max_batch: PositiveInt | None = None
    max_queue: Annotated[int, Field(ge=0)] = 256
    kv_size: Size | None = None


class CacheSettings(Strict):
    """The prompt cache."""

    cache: bool = True
    cache_type: CacheType = "ram"
    cache_size: Size = ByteSize(2 << 30)
    cache_dir: Annotated[str, Field(min_length=1)] | None = None

    @property
    def cache_folder(self) -> Path:
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "baton", "prompts")
        return Path(os.path.expanduser(self.cache_dir or default))

    def check_cache(self) -> None:
        """Once the flags have been laid over the file."""
        if self.cache_dir and self.cache_type != "disk":
            raise unusable("cache_dir: would do nothing with the cache in RAM; set cache_type to disk")


class StageSettings(EngineSettings):
    replicas: Annotated[int, Field(ge=1, le=64)] = 1
    addresses: tuple[Annotated[str, Field(pattern=r"^\S+:\d+$")], ...] = ()

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if self.addresses and (local := sorted(self.model_fields_set - {"addresses"})):
            raise ValueError(f"a stage with addresses is not started here, so {', '.join(local)} would do nothing")
        return self


def _inline_pipeline(value: Any) -> Any:
    """Validated apart from the union, so that an error names the fault and not the alternatives."""
    return Pipeline.model_validate(value) if isinstance(value, dict) else value


class ModelSettings(Strict):
    model: str | None = None
    pipeline: Annotated[str | Pipeline | None, BeforeValidator(_inline_pipeline)] = None
    stages: dict[str, StageSettings] = Field(default_factory=dict)

    def open(self) -> tuple[Checkpoint, Pipeline]:
        checkpoint = Checkpoint(self.model)
        pipeline = resolve_pipeline(self.pipeline, checkpoint)
        ids = [stage.id for stage in pipeline.stages]
        if unknown := [name for name in self.stages if name not in ids]:
            raise unusable(f"pipeline {pipeline.name} has no stage {unknown[0]!r}; its stages are {', '.join(ids)}")
        return checkpoint, pipeline


class Stack(CacheSettings):
    version: Literal[1]
    host: str = "127.0.0.1"
    port: Port = DEFAULT_PORT
    log_level: LogLevel = "info"
    models: Annotated[dict[str, ModelSettings], Field(min_length=1)]


class WorkerSettings(EngineSettings, CacheSettings):
    kind: Kind
    model: str | None = None
    own_prefix: bool = False
    host: str = "127.0.0.1"
    port: Port = 0
    log_level: LogLevel = "info"
    cores: tuple[int, int] | None = None  # from a launcher: the file descriptor of its busy table, and a slot in it

    @property
    def reads_tokens(self) -> bool:
        return self.kind == "ar" or self.own_prefix

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kv_size and self.kind != "ar":
            raise ValueError("kv_size is for an ar stage")
        return self


def read_stack(path: Path) -> Stack:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise unusable(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error
    try:
        stack = Stack.model_validate(content)
    except ValidationError as error:
        raise explain(path, error) from error
    for alias, entry in stack.models.items():
        if entry.model and (folder := path.parent / entry.model).is_dir():
            stack.models[alias] = entry.model_copy(update={"model": str(folder.absolute())})
    if stack.cache_dir:
        return stack.model_copy(update={"cache_dir": str(path.parent.absolute() / os.path.expanduser(stack.cache_dir))})
    return stack
