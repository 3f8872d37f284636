from baton.v1 import gateway_pb2 as _gateway_pb2
from baton.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hidden(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    HIDDEN_UNSPECIFIED: _ClassVar[Hidden]
    HIDDEN_ALL: _ClassVar[Hidden]
    HIDDEN_LAST: _ClassVar[Hidden]
    HIDDEN_MEAN: _ClassVar[Hidden]
HIDDEN_UNSPECIFIED: Hidden
HIDDEN_ALL: Hidden
HIDDEN_LAST: Hidden
HIDDEN_MEAN: Hidden

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("kind", "fingerprint", "weights_id", "dtype", "device", "reads_tokens", "max_batch", "max_queue", "running", "waiting", "context_tokens", "stage_weights_id", "vocabulary", "embedding_width", "adapters", "resume_seconds", "instance", "caches", "stage", "dit", "backends", "tokenizers_id", "family", "adapter_folder")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class BackendsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    READS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STAGE_WEIGHTS_ID_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_WIDTH_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RESUME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DIT_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZERS_ID_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FOLDER_FIELD_NUMBER: _ClassVar[int]
    kind: str
    fingerprint: str
    weights_id: str
    dtype: str
    device: str
    reads_tokens: bool
    max_batch: int
    max_queue: int
    running: int
    waiting: int
    context_tokens: int
    stage_weights_id: str
    vocabulary: int
    embedding_width: int
    adapters: _containers.ScalarMap[str, str]
    resume_seconds: float
    instance: str
    caches: bool
    stage: str
    dit: DitInfo
    backends: _containers.ScalarMap[str, str]
    tokenizers_id: str
    family: str
    adapter_folder: AdapterFolder
    def __init__(self, kind: _Optional[str] = ..., fingerprint: _Optional[str] = ..., weights_id: _Optional[str] = ..., dtype: _Optional[str] = ..., device: _Optional[str] = ..., reads_tokens: _Optional[bool] = ..., max_batch: _Optional[int] = ..., max_queue: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., context_tokens: _Optional[int] = ..., stage_weights_id: _Optional[str] = ..., vocabulary: _Optional[int] = ..., embedding_width: _Optional[int] = ..., adapters: _Optional[_Mapping[str, str]] = ..., resume_seconds: _Optional[float] = ..., instance: _Optional[str] = ..., caches: _Optional[bool] = ..., stage: _Optional[str] = ..., dit: _Optional[_Union[DitInfo, _Mapping]] = ..., backends: _Optional[_Mapping[str, str]] = ..., tokenizers_id: _Optional[str] = ..., family: _Optional[str] = ..., adapter_folder: _Optional[_Union[AdapterFolder, _Mapping]] = ...) -> None: ...

class AdapterFolder(_message.Message):
    __slots__ = ("marks",)
    class MarksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MARKS_FIELD_NUMBER: _ClassVar[int]
    marks: _containers.ScalarMap[str, str]
    def __init__(self, marks: _Optional[_Mapping[str, str]] = ...) -> None: ...

class AdapterQuery(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class AdapterAnswer(_message.Message):
    __slots__ = ("adapters",)
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AdapterVersions
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AdapterVersions, _Mapping]] = ...) -> None: ...
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.MessageMap[str, AdapterVersions]
    def __init__(self, adapters: _Optional[_Mapping[str, AdapterVersions]] = ...) -> None: ...

class AdapterVersions(_message.Message):
    __slots__ = ("hashes",)
    HASHES_FIELD_NUMBER: _ClassVar[int]
    hashes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, hashes: _Optional[_Iterable[str]] = ...) -> None: ...

class DitInfo(_message.Message):
    __slots__ = ("geometry", "features", "tasks", "solvers")
    GEOMETRY_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    SOLVERS_FIELD_NUMBER: _ClassVar[int]
    geometry: LatentGeometry
    features: _containers.RepeatedScalarFieldContainer[str]
    tasks: _containers.RepeatedCompositeFieldContainer[PipelineTask]
    solvers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, geometry: _Optional[_Union[LatentGeometry, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., tasks: _Optional[_Iterable[_Union[PipelineTask, _Mapping]]] = ..., solvers: _Optional[_Iterable[str]] = ...) -> None: ...

class PipelineTask(_message.Message):
    __slots__ = ("name", "controlnet", "pipeline", "fields", "options", "steps", "fixed_steps", "size", "size_multiple", "scale", "several_images", "negative_scale", "text_tokens", "guidance_is_true_cfg", "controlnet_id", "frame_multiple", "fps")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PipelineOption
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PipelineOption, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTROLNET_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    FIXED_STEPS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SIZE_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SEVERAL_IMAGES_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_SCALE_FIELD_NUMBER: _ClassVar[int]
    TEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_IS_TRUE_CFG_FIELD_NUMBER: _ClassVar[int]
    CONTROLNET_ID_FIELD_NUMBER: _ClassVar[int]
    FRAME_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    FPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    controlnet: str
    pipeline: str
    fields: _containers.RepeatedScalarFieldContainer[str]
    options: _containers.MessageMap[str, PipelineOption]
    steps: int
    fixed_steps: bool
    size: SizeChoice
    size_multiple: int
    scale: int
    several_images: bool
    negative_scale: float
    text_tokens: int
    guidance_is_true_cfg: bool
    controlnet_id: str
    frame_multiple: int
    fps: float
    def __init__(self, name: _Optional[str] = ..., controlnet: _Optional[str] = ..., pipeline: _Optional[str] = ..., fields: _Optional[_Iterable[str]] = ..., options: _Optional[_Mapping[str, PipelineOption]] = ..., steps: _Optional[int] = ..., fixed_steps: _Optional[bool] = ..., size: _Optional[_Union[SizeChoice, _Mapping]] = ..., size_multiple: _Optional[int] = ..., scale: _Optional[int] = ..., several_images: _Optional[bool] = ..., negative_scale: _Optional[float] = ..., text_tokens: _Optional[int] = ..., guidance_is_true_cfg: _Optional[bool] = ..., controlnet_id: _Optional[str] = ..., frame_multiple: _Optional[int] = ..., fps: _Optional[float] = ...) -> None: ...

class PipelineOption(_message.Message):
    __slots__ = ("types", "single", "list", "default")
    TYPES_FIELD_NUMBER: _ClassVar[int]
    SINGLE_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    types: _containers.RepeatedScalarFieldContainer[str]
    single: bool
    list: bool
    default: str
    def __init__(self, types: _Optional[_Iterable[str]] = ..., single: _Optional[bool] = ..., list: _Optional[bool] = ..., default: _Optional[str] = ...) -> None: ...

class PipelineCall(_message.Message):
    __slots__ = ("pipeline", "values", "options", "images", "mask", "controlnets", "control", "cache_salt")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    CONTROLNETS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    values: str
    options: str
    images: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    mask: _tensor_pb2.Tensor
    controlnets: _containers.RepeatedScalarFieldContainer[str]
    control: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    cache_salt: str
    def __init__(self, pipeline: _Optional[str] = ..., values: _Optional[str] = ..., options: _Optional[str] = ..., images: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., controlnets: _Optional[_Iterable[str]] = ..., control: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class Redrawing(_message.Message):
    __slots__ = ("pixels", "mask", "strength", "cache_salt")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    STRENGTH_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    pixels: _tensor_pb2.Tensor
    mask: _tensor_pb2.Tensor
    strength: float
    cache_salt: str
    def __init__(self, pixels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., strength: _Optional[float] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class Overlay(_message.Message):
    __slots__ = ("pixels", "mask")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    pixels: _tensor_pb2.Tensor
    mask: _tensor_pb2.Tensor
    def __init__(self, pixels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class LatentGeometry(_message.Message):
    __slots__ = ("leading", "scale", "size_multiple")
    LEADING_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SIZE_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    leading: _containers.RepeatedScalarFieldContainer[int]
    scale: int
    size_multiple: int
    def __init__(self, leading: _Optional[_Iterable[int]] = ..., scale: _Optional[int] = ..., size_multiple: _Optional[int] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("stage", "fingerprint", "ar", "dit", "encoder", "adapter_query", "decode", "filter_query", "upstream", "priority", "adapters", "silence_s", "retry", "caller", "weight", "adapter_versions")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class AdapterVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STAGE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    AR_FIELD_NUMBER: _ClassVar[int]
    DIT_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_QUERY_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    FILTER_QUERY_FIELD_NUMBER: _ClassVar[int]
    UPSTREAM_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    SILENCE_S_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    fingerprint: str
    ar: ArWork
    dit: DitWork
    encoder: EncoderWork
    adapter_query: AdapterQuery
    decode: VideoFormat
    filter_query: FilterQuery
    upstream: Upstream
    priority: int
    adapters: _containers.ScalarMap[str, float]
    silence_s: float
    retry: bool
    caller: str
    weight: float
    adapter_versions: _containers.ScalarMap[str, str]
    def __init__(self, stage: _Optional[str] = ..., fingerprint: _Optional[str] = ..., ar: _Optional[_Union[ArWork, _Mapping]] = ..., dit: _Optional[_Union[DitWork, _Mapping]] = ..., encoder: _Optional[_Union[EncoderWork, _Mapping]] = ..., adapter_query: _Optional[_Union[AdapterQuery, _Mapping]] = ..., decode: _Optional[_Union[VideoFormat, _Mapping]] = ..., filter_query: _Optional[_Union[FilterQuery, _Mapping]] = ..., upstream: _Optional[_Union[Upstream, _Mapping]] = ..., priority: _Optional[int] = ..., adapters: _Optional[_Mapping[str, float]] = ..., silence_s: _Optional[float] = ..., retry: _Optional[bool] = ..., caller: _Optional[str] = ..., weight: _Optional[float] = ..., adapter_versions: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Upstream(_message.Message):
    __slots__ = ("address", "plan", "server_name", "tensors", "max_tokens")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SERVER_NAME_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    address: str
    plan: RunRequest
    server_name: str
    tensors: _containers.RepeatedScalarFieldContainer[str]
    max_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, address: _Optional[str] = ..., plan: _Optional[_Union[RunRequest, _Mapping]] = ..., server_name: _Optional[str] = ..., tensors: _Optional[_Iterable[str]] = ..., max_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class NamedValues(_message.Message):
    __slots__ = ("tensors",)
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.MessageMap[str, _tensor_pb2.Tensor]
    def __init__(self, tensors: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("ids", "unconditional_ids", "cache_salt", "features", "places")
    IDS_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    unconditional_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    features: _containers.RepeatedCompositeFieldContainer[PromptFeature]
    places: _tensor_pb2.Tensor
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., unconditional_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., features: _Optional[_Iterable[_Union[PromptFeature, _Mapping]]] = ..., places: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class EncoderWork(_message.Message):
    __slots__ = ("prompt", "drop", "values", "send", "call", "seed")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    drop: int
    values: _containers.RepeatedCompositeFieldContainer[NamedValues]
    send: _containers.RepeatedScalarFieldContainer[str]
    call: PipelineCall
    seed: int
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., drop: _Optional[int] = ..., values: _Optional[_Iterable[_Union[NamedValues, _Mapping]]] = ..., send: _Optional[_Iterable[str]] = ..., call: _Optional[_Union[PipelineCall, _Mapping]] = ..., seed: _Optional[int] = ...) -> None: ...

class PromptFeature(_message.Message):
    __slots__ = ("identity", "start", "unconditional_start", "length", "views", "embeddings")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    UNCONDITIONAL_START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    identity: bytes
    start: int
    unconditional_start: int
    length: int
    views: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    embeddings: _tensor_pb2.Tensor
    def __init__(self, identity: _Optional[bytes] = ..., start: _Optional[int] = ..., unconditional_start: _Optional[int] = ..., length: _Optional[int] = ..., views: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., embeddings: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ArWork(_message.Message):
    __slots__ = ("prompt", "script", "sampling", "max_tokens", "blank_id", "send", "shrink_to_fit", "hidden", "hold_as", "resume", "replay")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLANK_ID_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    SHRINK_TO_FIT_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    HOLD_AS_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    script: _containers.RepeatedCompositeFieldContainer[Instruction]
    sampling: Sampling
    max_tokens: int
    blank_id: int
    send: _containers.RepeatedScalarFieldContainer[str]
    shrink_to_fit: bool
    hidden: Hidden
    hold_as: str
    resume: Resumption
    replay: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., script: _Optional[_Iterable[_Union[Instruction, _Mapping]]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., blank_id: _Optional[int] = ..., send: _Optional[_Iterable[str]] = ..., shrink_to_fit: _Optional[bool] = ..., hidden: _Optional[_Union[Hidden, str]] = ..., hold_as: _Optional[str] = ..., resume: _Optional[_Union[Resumption, _Mapping]] = ..., replay: _Optional[_Iterable[int]] = ...) -> None: ...

class Resumption(_message.Message):
    __slots__ = ("name", "length")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    length: int
    def __init__(self, name: _Optional[str] = ..., length: _Optional[int] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("force", "sample", "choose", "cut")
    FORCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    CHOOSE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    force: Force
    sample: Sample
    choose: Choose
    cut: Cut
    def __init__(self, force: _Optional[_Union[Force, _Mapping]] = ..., sample: _Optional[_Union[Sample, _Mapping]] = ..., choose: _Optional[_Union[Choose, _Mapping]] = ..., cut: _Optional[_Union[Cut, _Mapping]] = ...) -> None: ...

class Force(_message.Message):
    __slots__ = ("ids", "silent")
    IDS_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    silent: bool
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., silent: _Optional[bool] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("stop_ids", "closing_id", "banned_ids", "id_limit")
    STOP_IDS_FIELD_NUMBER: _ClassVar[int]
    CLOSING_ID_FIELD_NUMBER: _ClassVar[int]
    BANNED_IDS_FIELD_NUMBER: _ClassVar[int]
    ID_LIMIT_FIELD_NUMBER: _ClassVar[int]
    stop_ids: _containers.RepeatedScalarFieldContainer[int]
    closing_id: int
    banned_ids: _containers.RepeatedScalarFieldContainer[int]
    id_limit: int
    def __init__(self, stop_ids: _Optional[_Iterable[int]] = ..., closing_id: _Optional[int] = ..., banned_ids: _Optional[_Iterable[int]] = ..., id_limit: _Optional[int] = ...) -> None: ...

class Choose(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Cut(_message.Message):
    __slots__ = ("start", "through_id")
    START_FIELD_NUMBER: _ClassVar[int]
    THROUGH_ID_FIELD_NUMBER: _ClassVar[int]
    start: int
    through_id: int
    def __init__(self, start: _Optional[int] = ..., through_id: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed", "min_p", "repetition_penalty", "logprobs", "like_torch")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LIKE_TORCH_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    min_p: float
    repetition_penalty: float
    logprobs: int
    like_torch: bool
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logprobs: _Optional[int] = ..., like_torch: _Optional[bool] = ...) -> None: ...

class DitWork(_message.Message):
    __slots__ = ("prompt", "sizes", "steps", "guidance", "flow_shift", "seed", "n", "format", "quality", "previews", "cache_backend", "cache_config", "additional_information", "emit_latents", "values", "call", "redrawing", "overlay", "references", "solver", "solver_config", "emit_trajectory", "sends_journal", "journal", "video", "send")
    class AdditionalInformationEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _gateway_pb2.Information
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_gateway_pb2.Information, _Mapping]] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GUIDANCE_FIELD_NUMBER: _ClassVar[int]
    FLOW_SHIFT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    QUALITY_FIELD_NUMBER: _ClassVar[int]
    PREVIEWS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BACKEND_FIELD_NUMBER: _ClassVar[int]
    CACHE_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ADDITIONAL_INFORMATION_FIELD_NUMBER: _ClassVar[int]
    EMIT_LATENTS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    REDRAWING_FIELD_NUMBER: _ClassVar[int]
    OVERLAY_FIELD_NUMBER: _ClassVar[int]
    REFERENCES_FIELD_NUMBER: _ClassVar[int]
    SOLVER_FIELD_NUMBER: _ClassVar[int]
    SOLVER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    EMIT_TRAJECTORY_FIELD_NUMBER: _ClassVar[int]
    SENDS_JOURNAL_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    SEND_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    sizes: _containers.RepeatedCompositeFieldContainer[SizeChoice]
    steps: int
    guidance: float
    flow_shift: float
    seed: int
    n: int
    format: str
    quality: int
    previews: int
    cache_backend: str
    cache_config: _struct_pb2.Struct
    additional_information: _containers.MessageMap[str, _gateway_pb2.Information]
    emit_latents: bool
    values: _containers.RepeatedCompositeFieldContainer[NamedValues]
    call: PipelineCall
    redrawing: Redrawing
    overlay: Overlay
    references: References
    solver: str
    solver_config: _struct_pb2.Struct
    emit_trajectory: bool
    sends_journal: bool
    journal: _containers.RepeatedCompositeFieldContainer[JournalChunk]
    video: VideoFormat
    send: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sizes: _Optional[_Iterable[_Union[SizeChoice, _Mapping]]] = ..., steps: _Optional[int] = ..., guidance: _Optional[float] = ..., flow_shift: _Optional[float] = ..., seed: _Optional[int] = ..., n: _Optional[int] = ..., format: _Optional[str] = ..., quality: _Optional[int] = ..., previews: _Optional[int] = ..., cache_backend: _Optional[str] = ..., cache_config: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., additional_information: _Optional[_Mapping[str, _gateway_pb2.Information]] = ..., emit_latents: _Optional[bool] = ..., values: _Optional[_Iterable[_Union[NamedValues, _Mapping]]] = ..., call: _Optional[_Union[PipelineCall, _Mapping]] = ..., redrawing: _Optional[_Union[Redrawing, _Mapping]] = ..., overlay: _Optional[_Union[Overlay, _Mapping]] = ..., references: _Optional[_Union[References, _Mapping]] = ..., solver: _Optional[str] = ..., solver_config: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., emit_trajectory: _Optional[bool] = ..., sends_journal: _Optional[bool] = ..., journal: _Optional[_Iterable[_Union[JournalChunk, _Mapping]]] = ..., video: _Optional[_Union[VideoFormat, _Mapping]] = ..., send: _Optional[_Iterable[str]] = ...) -> None: ...

class JournalChunk(_message.Message):
    __slots__ = ("index", "step", "data", "last")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    index: int
    step: int
    data: bytes
    last: bool
    def __init__(self, index: _Optional[int] = ..., step: _Optional[int] = ..., data: _Optional[bytes] = ..., last: _Optional[bool] = ...) -> None: ...

class References(_message.Message):
    __slots__ = ("images", "cache_salt")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    images: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    cache_salt: str
    def __init__(self, images: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class SizeChoice(_message.Message):
    __slots__ = ("token_id", "width", "height", "frames")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    width: int
    height: int
    frames: int
    def __init__(self, token_id: _Optional[int] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., frames: _Optional[int] = ...) -> None: ...

class VideoFormat(_message.Message):
    __slots__ = ("format", "fps", "quality")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FPS_FIELD_NUMBER: _ClassVar[int]
    QUALITY_FIELD_NUMBER: _ClassVar[int]
    format: str
    fps: float
    quality: int
    def __init__(self, format: _Optional[str] = ..., fps: _Optional[float] = ..., quality: _Optional[int] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("tokens", "tensor", "progress", "image", "report", "preview", "output", "adapter_answer", "journal", "filter_answer")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ANSWER_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    FILTER_ANSWER_FIELD_NUMBER: _ClassVar[int]
    tokens: Tokens
    tensor: NamedChunk
    progress: _gateway_pb2.Progress
    image: _gateway_pb2.ImageChunk
    report: Report
    preview: _gateway_pb2.Preview
    output: _gateway_pb2.OutputChunk
    adapter_answer: AdapterAnswer
    journal: JournalChunk
    filter_answer: FilterAnswer
    def __init__(self, tokens: _Optional[_Union[Tokens, _Mapping]] = ..., tensor: _Optional[_Union[NamedChunk, _Mapping]] = ..., progress: _Optional[_Union[_gateway_pb2.Progress, _Mapping]] = ..., image: _Optional[_Union[_gateway_pb2.ImageChunk, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., preview: _Optional[_Union[_gateway_pb2.Preview, _Mapping]] = ..., output: _Optional[_Union[_gateway_pb2.OutputChunk, _Mapping]] = ..., adapter_answer: _Optional[_Union[AdapterAnswer, _Mapping]] = ..., journal: _Optional[_Union[JournalChunk, _Mapping]] = ..., filter_answer: _Optional[_Union[FilterAnswer, _Mapping]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids", "logprob", "report", "stage")
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprob: _gateway_pb2.TokenLogprob
    report: Report
    stage: str
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., logprob: _Optional[_Union[_gateway_pb2.TokenLogprob, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., stage: _Optional[str] = ...) -> None: ...

class NamedChunk(_message.Message):
    __slots__ = ("chunk", "start", "row", "name")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    chunk: _tensor_pb2.TensorChunk
    start: int
    row: int
    name: str
    def __init__(self, chunk: _Optional[_Union[_tensor_pb2.TensorChunk, _Mapping]] = ..., start: _Optional[int] = ..., row: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("timing", "truncated", "steps", "handoff_s", "cached_tokens", "step_cache", "notices")
    TIMING_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_S_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEP_CACHE_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    timing: _gateway_pb2.StageTiming
    truncated: bool
    steps: _gateway_pb2.Steps
    handoff_s: float
    cached_tokens: int
    step_cache: _gateway_pb2.StepCacheReport
    notices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, timing: _Optional[_Union[_gateway_pb2.StageTiming, _Mapping]] = ..., truncated: _Optional[bool] = ..., steps: _Optional[_Union[_gateway_pb2.Steps, _Mapping]] = ..., handoff_s: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., step_cache: _Optional[_Union[_gateway_pb2.StepCacheReport, _Mapping]] = ..., notices: _Optional[_Iterable[str]] = ...) -> None: ...

class FilterQuery(_message.Message):
    __slots__ = ("filter", "texts", "pictures", "files")
    FILTER_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    PICTURES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    filter: str
    texts: _containers.RepeatedScalarFieldContainer[str]
    pictures: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    files: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, filter: _Optional[str] = ..., texts: _Optional[_Iterable[str]] = ..., pictures: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., files: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FilterAnswer(_message.Message):
    __slots__ = ("blocks", "reads")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    blocks: bool
    reads: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[bool] = ..., reads: _Optional[_Iterable[str]] = ...) -> None: ...

class JobEvents(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[_gateway_pb2.GenerateResponse]
    def __init__(self, events: _Optional[_Iterable[_Union[_gateway_pb2.GenerateResponse, _Mapping]]] = ...) -> None: ...

class SavedJournal(_message.Message):
    __slots__ = ("version", "context", "parts")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    context: bytes
    parts: _containers.RepeatedCompositeFieldContainer[JournalChunk]
    def __init__(self, version: _Optional[int] = ..., context: _Optional[bytes] = ..., parts: _Optional[_Iterable[_Union[JournalChunk, _Mapping]]] = ...) -> None: ...
