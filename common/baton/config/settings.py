"""Settings, and the stack file that holds them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PositiveInt, model_validator

from baton.config.checkpoint import Checkpoint
from baton.config.choices import CacheType, ChatImages, Dtype, Offload, Quantization
from baton.config.defaults import check_defaults
from baton.config.families import detect_family, resolve_pipeline
from baton.config.filters import Filter
from baton.config.strict import Strict
from baton.config.topology import STOCK_PIPELINES, VAE_BRIDGE, Kind, Pipeline
from baton.config.webhooks import check_url, check_webhook_secret
from baton.config.yaml_files import read_yaml
from baton.errors import unusable
from baton.rpc.channels import DEFAULT_PORT, check_secret
from baton.telemetry.logs import LogLevel

Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(gt=0, lt=2**60)]  # bytes, or text such as 2GiB and 500 MB
Adapters = dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], Annotated[str, Field(min_length=1)]]  # name: source
File = Annotated[str, Field(min_length=1)]
Revision = Annotated[str, Field(min_length=1)]  # a branch, a tag or a commit of a hub repo
Seconds = Annotated[float, Field(ge=0, le=86_400)]
DNS = "dns:///"  # the prefix of an address whose DNS name resolves to any number of replicas
_FILE_KEYS = ("cache_dir", "cluster_cert", "cluster_key", "cluster_ca", "tls_cert", "tls_key", "api_keys")
# The settings for one kind of stage.
STAGE_KINDS = {"kv_size": "ar", "resume_seconds": "ar", "request_memory": "dit", "vae_tile": "dit"}
STAGE_KINDS |= {"guidance_parallel": "dit", "sequence_parallel": "dit", "speculate": "ar"}
STEP_CACHE_KEYS = ("cache_backend", "cache_config", "calibration")
_YEAR_S = 366 * 86_400
_MAX_BATCH = {"ar": 64, "encoder": 8, "dit": 8}


def _check_address(text: str) -> str:
    match = re.fullmatch(rf"(?:{DNS})?(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{{1,5}})", text)
    if not (match and 0 < int(match[1]) < 65536):
        raise ValueError(f"must be HOST:PORT or {DNS}NAME:PORT, got {text!r}")
    return text


def listed_gpus(device: str) -> list[int]:
    return [int(index) for index in re.findall(r"\d+", device)]


def _check_together(settings: Strict, *keys: str) -> None:
    missing = [key for key in keys if not getattr(settings, key)]
    if 0 < len(missing) < len(keys):
        raise unusable(f"{missing[0]}: is missing; give all of {', '.join(keys)}")


Secret = Annotated[str, AfterValidator(check_secret)]
_Url = Annotated[str, AfterValidator(check_url)]


class ServiceSettings(Strict):
    """What the gateway and the workers share."""

    host: str = "127.0.0.1"
    port: Port = 0
    log_level: LogLevel = "info"
    health_port: Port | None = None
    metrics_port: Port | None = None
    drain_seconds: Seconds = 30
    cluster_token: Secret | None = Field(None, repr=False)
    cluster_cert: File | None = None
    cluster_key: File | None = None
    cluster_ca: File | None = None

    def check_credentials(self) -> None:
        """Refuses a partial set of TLS files. Call it after the flags are merged with the stack file."""
        _check_together(self, "cluster_cert", "cluster_key", "cluster_ca")


class EngineSettings(Strict):
    dtype: Dtype = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+(, ?(cuda:)?\d+)*)?)$")] = "auto"
    tensor_parallel: Annotated[int, Field(ge=1, le=128)] = 1
    guidance_parallel: Annotated[int, Field(ge=1, le=2)] = 1
    sequence_parallel: Annotated[int, Field(ge=1, le=128)] = 1
    quantize: Quantization | None = None
    offload: Offload | None = None  # None is the least that fits
    device_memory: Size | None = None  # what Baton's workers may take of each device, together
    adapter_memory: Size | None = None
    compile: bool = False
    plain_backends: bool = False
    threads: PositiveInt | None = None
    max_batch: PositiveInt | None = None
    max_queue: Annotated[int, Field(ge=0)] = 256
    kv_size: Size | None = None
    resume_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = None
    speculate: Annotated[int, Field(ge=0, le=15)] = 0  # with its own token, a draft fits one block
    request_memory: Size | None = None
    vae_tile: Annotated[int, Field(ge=64)] | None = None
    stuck_seconds: Annotated[Seconds, Field(ge=1)] = 60

    @property
    def world_size(self) -> int:
        """The ranks of one worker."""
        return self.tensor_parallel * self.guidance_parallel * self.sequence_parallel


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
        """Refuses a `cache_dir` that has no effect. Call it after the flags are merged with the stack file."""
        if self.cache_dir and self.cache_type != "disk":
            raise unusable("cache_dir: would do nothing with the cache in RAM; set cache_type to disk")


class StageSettings(EngineSettings):
    replicas: Annotated[int, Field(ge=1, le=64)] = 1
    addresses: tuple[Annotated[str, AfterValidator(_check_address)], ...] = ()

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if self.addresses and (local := sorted(self.model_fields_set - {"addresses"})):
            raise ValueError(f"a stage with addresses is not started here, so {', '.join(local)} would do nothing")
        return self

    def device_of(self, replica: int) -> str:
        """Returns one replica's device.

        A list of GPUs is split among the replicas when it has one for each of their ranks. Otherwise they share it.
        """
        gpus, ranks = listed_gpus(self.device), self.world_size
        if len(gpus) != ranks * self.replicas:
            return self.device
        return "cuda:" + ",".join(map(str, gpus[replica * ranks : (replica + 1) * ranks]))


def _inline_pipeline(value: Any) -> Any:
    """Validates an inline pipeline outside the union, so that an error names the fault and not every alternative."""
    return Pipeline.model_validate(value) if isinstance(value, dict) else value


def _stock_family(checkpoint: Checkpoint, key: str) -> str:
    """Only diffusers' own pipelines run ControlNets, so those turn a hand-written family's model into a stock one."""
    if not checkpoint.has_parts:
        raise unusable(f"{key}: this is for a pipeline of diffusers, and model {checkpoint.name!r} is none")
    return "stock"


class ModelSettings(Strict):
    model: str | None = None
    revision: Revision | None = None
    pipeline: Annotated[str | Pipeline | None, BeforeValidator(_inline_pipeline)] = None
    stages: dict[str, StageSettings] = Field(default_factory=dict)
    cache_backend: str | None = None
    cache_config: dict[str, Any] | None = None
    calibration: Annotated[str, Field(min_length=1)] | None = None  # a folder
    adapters: Adapters = Field(default_factory=dict)
    adapter_dir: File | None = None
    controlnets: Adapters = Field(default_factory=dict)
    components: Adapters = Field(default_factory=dict)  # files that take the place of the checkpoint's own networks
    filters: tuple[Filter, ...] = ()  # beside the stack's
    idle_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None  # with it, it loads on demand
    defaults: Annotated[dict[str, Any], AfterValidator(check_defaults)] = Field(default_factory=dict)

    @property
    def step_cache(self) -> tuple[str | None, dict[str, Any] | None]:
        """The default backend and its settings. They have keys of their own, and may also be among the defaults."""
        backend = self.cache_backend or self.defaults.get("cache_backend")
        return backend, self.cache_config or self.defaults.get("cache_config")

    def open(self) -> tuple[Checkpoint, Pipeline]:
        checkpoint = Checkpoint(self.model, revision=self.revision, replacements=self.components)
        bridges = [stage.bridge for stage in self.pipeline.stages] if isinstance(self.pipeline, Pipeline) else []
        if self.pipeline in STOCK_PIPELINES or {"record2diffusion", VAE_BRIDGE} & set(bridges) or self.controlnets:
            checkpoint.family = _stock_family(checkpoint, "controlnets" if self.controlnets else "pipeline")
        pipeline = resolve_pipeline(self.pipeline, checkpoint)
        ids = [stage.id for stage in pipeline.stages]
        if unknown := [name for name in self.stages if name not in ids]:
            raise unusable(f"pipeline {pipeline.name} has no stage {unknown[0]!r}; its stages are {', '.join(ids)}")
        if not pipeline.draws and (idle := [key for key in STEP_CACHE_KEYS if getattr(self, key)]):
            raise unusable(f"{idle[0]}: would do nothing, since pipeline {pipeline.name} writes only text")
        if twice := [key for key in STEP_CACHE_KEYS if getattr(self, key) and key in self.defaults]:
            raise unusable(f"{twice[0]}: is given both by itself and among the defaults")
        for stage in pipeline.stages:
            if stage.model and detect_family(Checkpoint(stage.model)).name != "causal_lm":
                raise unusable(f"stage {stage.id!r} rewrites the prompt, and {stage.model!r} is no language model")
        return checkpoint, pipeline


class Stack(ServiceSettings, CacheSettings):
    version: Literal[1]
    port: Port = DEFAULT_PORT
    http_port: Port | None = None
    chat_images: ChatImages = "content"
    tls_cert: File | None = None
    tls_key: File | None = None
    api_key: Secret | None = Field(None, repr=False)
    api_keys: File | None = None
    log_prompts: bool = False
    mesh: bool = False
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    failover_wait: Seconds = 20
    worker_timeout: Annotated[Seconds, Field(ge=0.2)] = 10
    max_requests: PositiveInt = 2048
    max_connection_age: Annotated[Seconds, Field(ge=1)] | None = None
    jobs: File | None = Field(None, repr=False)  # a database's URL or file, or "none"
    outputs: File | None = Field(None, repr=False)  # a folder, or a URL of fsspec's
    job_seconds: Annotated[float, Field(gt=0, le=10 * _YEAR_S)] = 7 * 86_400
    job_concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    link_seconds: Annotated[float, Field(ge=1, le=_YEAR_S)] = 3600
    public_url: _Url | None = None
    webhook_urls: tuple[_Url, ...] = ()
    webhook_secret: Annotated[Secret, AfterValidator(check_webhook_secret)] | None = Field(None, repr=False)
    filters: tuple[Filter, ...] = ()
    mark_generated: bool = False
    save_prompts: bool = True
    models: Annotated[dict[str, ModelSettings], Field(min_length=1)]

    def check_credentials(self) -> None:
        super().check_credentials()
        _check_together(self, "tls_cert", "tls_key")
        _check_together(self, "webhook_urls", "webhook_secret")


class GatewaySettings(Stack):
    launched: tuple[str, ...] = ()  # the addresses of a launcher's own workers, which must all be ready before it is
    versions: dict[str, int] = Field(default_factory=dict)  # from a launcher: its number for each model's version

    def check_addresses(self) -> None:
        """For a gateway with no launcher."""
        for alias, model in self.models.items():
            if model.idle_seconds is not None:
                raise unusable("idle_seconds: would do nothing, since only `baton serve` starts and stops workers")
            for stage in model.open()[1].chain:
                if not model.stages.get(stage.id, StageSettings()).addresses:
                    remedy = f"give --worker {stage.id}=HOST:PORT"
                    raise unusable(f"stage {stage.id!r} of model {alias!r} has no address; {remedy}")


class Place(Strict):
    """A process's place among its worker's ranks."""

    rank: int = 0
    local_rank: int = 0
    local_ranks: int | None = None  # on this machine. None is all of them
    rendezvous: str | None = None  # None when this process is to start the others


class SharedTable(Strict):
    """A file that a launcher shares with its workers, with a slot for each."""

    descriptor: int
    slot: int
    slots: int


class WorkerSettings(ServiceSettings, EngineSettings, CacheSettings):
    kind: Kind
    stage: str | None = None  # the family's id for it. None is the model's one stage of this kind
    model: str | None = None
    revision: Revision | None = None
    own_prefix: bool = False
    stock: bool = False  # runs diffusers' own pipeline, even where a hand-written family fits
    adapters: Adapters = Field(default_factory=dict)
    adapter_dir: File | None = None
    controlnets: Adapters = Field(default_factory=dict)
    components: Adapters = Field(default_factory=dict)
    metrics_host: str | None = None  # from a launcher, whose workers listen on loopback
    cores: tuple[int, int] | None = None  # from a launcher: the file descriptor of its busy table, and a slot in it
    memory_table: SharedTable | None = None  # from a launcher; see `baton_services.runtime.memory_table`
    # From a launcher whose models take turns on a device: what each device has with none loaded, once that is known.
    device_capacity: dict[str, int] = Field(default_factory=dict)
    wait_for_room: bool = False  # from such a launcher, which must agree before the weights are read
    first_gpu: int = 0  # from a launcher, which assigns the GPUs
    place: Place = Place()

    def open(self) -> Checkpoint:
        checkpoint = Checkpoint(self.model, revision=self.revision, replacements=self.components)
        if self.stock or self.controlnets:
            checkpoint.family = _stock_family(checkpoint, "controlnets" if self.controlnets else "stock")
        return checkpoint

    @property
    def batch_size(self) -> int:
        return self.max_batch or _MAX_BATCH[self.kind]

    @property
    def local_ranks(self) -> int:
        return self.place.local_ranks or self.world_size

    @property
    def reads_tokens(self) -> bool:
        return self.kind != "dit" or self.own_prefix

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        for key, kind in STAGE_KINDS.items():
            if getattr(self, key) != EngineSettings.model_fields[key].default and self.kind != kind:
                raise ValueError(f"{key} is for a stage of kind {kind}")
        if self.compile and self.plain_backends:
            raise ValueError("compile would do nothing with plain_backends")
        if (gpus := listed_gpus(self.device)) and not len(gpus) == len(set(gpus)) == self.local_ranks:
            raise ValueError(f"device: {self.device} must list a GPU of its own for each of {self.local_ranks} ranks")
        return self


def read_stack(path: Path) -> Stack:
    stack = read_yaml(path, Stack)

    def beside(folder: str) -> str:
        return str(path.parent.absolute() / os.path.expanduser(folder))

    def folder_or_hub_name(name: str) -> str:
        return beside(name) if os.path.exists(beside(name)) else name

    def with_folders(filters: tuple[Filter, ...]) -> dict[str, Any]:
        own = [one.model_copy(update={"model": folder_or_hub_name(one.model)}) if one.model else one for one in filters]
        return {"filters": tuple(own)} if own else {}

    for alias, entry in stack.models.items():
        folders: dict[str, Any] = {"model": folder_or_hub_name(entry.model)} if entry.model else {}
        for key in ("adapters", "controlnets", "components"):
            if sources := getattr(entry, key):
                folders[key] = {name: folder_or_hub_name(source) for name, source in sources.items()}
        if isinstance(entry.pipeline, Pipeline):
            stages = [
                stage.model_copy(update={"model": folder_or_hub_name(stage.model)}) if stage.model else stage
                for stage in entry.pipeline.stages
            ]
            folders["pipeline"] = entry.pipeline.model_copy(update={"stages": tuple(stages)})
        folders |= {key: beside(folder) for key in ("calibration", "adapter_dir") if (folder := getattr(entry, key))}
        stack.models[alias] = entry.model_copy(update=folders | with_folders(entry.filters))
    stores = [key for key in ("jobs", "outputs") if (own := getattr(stack, key)) and own != "none" and "://" not in own]
    files = {key: beside(getattr(stack, key)) for key in (*_FILE_KEYS, *stores) if getattr(stack, key)}
    return stack.model_copy(update=files | with_folders(stack.filters))
