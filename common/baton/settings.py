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
Adapters = dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], Annotated[str, Field(min_length=1)]]  # name: source
CacheType = Literal["ram", "disk"]
# The settings for one kind of stage.
STAGE_KINDS = {"kv_size": "ar", "resume_seconds": "ar", "request_memory": "dit", "vae_tile": "dit"}
STEP_CACHE_KEYS = ("cache_backend", "cache_config", "calibration")


class EngineSettings(Strict):
    dtype: Dtype = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    threads: PositiveInt | None = None
    max_batch: PositiveInt | None = None
    max_queue: Annotated[int, Field(ge=0)] = 256
    kv_size: Size | None = None
    resume_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = None
    request_memory: Size | None = None
    vae_tile: Annotated[int, Field(ge=64)] | None = None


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
    cache_backend: str | None = None
    cache_config: dict[str, Any] | None = None
    calibration: Annotated[str, Field(min_length=1)] | None = None  # a folder
    adapters: Adapters = Field(default_factory=dict)

    def open(self) -> tuple[Checkpoint, Pipeline]:
        checkpoint = Checkpoint(self.model)
        pipeline = resolve_pipeline(self.pipeline, checkpoint)
        ids = [stage.id for stage in pipeline.stages]
        if unknown := [name for name in self.stages if name not in ids]:
            raise unusable(f"pipeline {pipeline.name} has no stage {unknown[0]!r}; its stages are {', '.join(ids)}")
        if not pipeline.draws and (idle := [key for key in STEP_CACHE_KEYS if getattr(self, key)]):
            raise unusable(f"{idle[0]}: would do nothing, since pipeline {pipeline.name} writes only text")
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
    adapters: Adapters = Field(default_factory=dict)
    host: str = "127.0.0.1"
    port: Port = 0
    log_level: LogLevel = "info"
    cores: tuple[int, int] | None = None  # from a launcher: the file descriptor of its busy table, and a slot in it

    @property
    def reads_tokens(self) -> bool:
        return self.kind == "ar" or self.own_prefix

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        for key, kind in STAGE_KINDS.items():
            if getattr(self, key) and self.kind != kind:
                raise ValueError(f"{key} is for a stage of kind {kind}")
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

    def beside(folder: str) -> str:
        return str(path.parent.absolute() / os.path.expanduser(folder))

    def folder_or_hub_name(name: str) -> str:
        return beside(name) if os.path.isdir(beside(name)) else name

    for alias, entry in stack.models.items():
        folders: dict[str, Any] = {"model": folder_or_hub_name(entry.model)} if entry.model else {}
        if entry.adapters:
            folders["adapters"] = {name: folder_or_hub_name(source) for name, source in entry.adapters.items()}
        folders |= {"calibration": beside(entry.calibration)} if entry.calibration else {}
        stack.models[alias] = entry.model_copy(update=folders)
    return stack.model_copy(update={"cache_dir": beside(stack.cache_dir)}) if stack.cache_dir else stack
