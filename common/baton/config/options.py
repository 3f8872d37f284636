"""The table of request options.

Each row gives an option's Python type, its help and its limits. The client, the command line, files of prompts, the
HTTP routes, the playground, a model's defaults and the checks all read it. So a new option is a field in
gateway.proto, a row here, and the code that uses it, which finds it in `Request.options`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypedDict, get_args, get_origin, runtime_checkable

import PIL.Image

from baton.client.events import Image
from baton.config.choices import BACKENDS_HELP, SOLVERS
from baton.config.limits import MAX_INT, MAX_NAME_BYTES, MAX_TEXT_BYTES

Mode = Literal["direct", "recaption", "think"]
ImageData = bytes | str | os.PathLike[str] | Image | PIL.Image.Image  # a str is a path

# prompt: what the model reads, and how. sampling: how a token is picked. stopping: where the text ends.
# image: only for a pipeline that draws. routing: changes no result.
Group = Literal["general", "prompt", "sampling", "stopping", "image", "routing"]


@runtime_checkable
class TypedCacheConfig(Protocol):
    """Such as `TeaCacheConfig`. Naming their base here would make every client import pydantic."""

    backend: ClassVar[str]

    def model_dump(self, *, exclude_unset: bool) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Option:
    group: Group
    help: str
    range: tuple[float, float] | None = None
    max_entries: int | None = None  # of a list or a mapping
    max_bytes: int = MAX_NAME_BYTES  # of a string
    # An option that is one number, string or boolean gets a flag and an HTTP field, unless these are False.
    flag: bool | str = True  # a string is the flag's spelling, in place of --NAME
    http: bool | str = True  # a string is the field's name, in place of NAME
    env: str | None = None  # the flag's variable
    in_file: bool = True  # a line of a file of prompts may give it
    in_defaults: bool = True  # a model's `defaults` may give it
    label: str | None = None  # with one, a number gets a control in the playground
    scalar: Any = None  # int, float, str, bool or a Literal, from the row's type. None for any other type


def _per_request(group: Group, help: str, **keys: Any) -> Option:
    """An option that belongs to one request, so that a default makes no sense."""
    return Option(group, help, in_defaults=False, **keys)


def _api_only(group: Group, help: str, **keys: Any) -> Option:
    """An option that only gRPC and the Python client have."""
    return _per_request(group, help, flag=False, http=False, in_file=False, **keys)


class _Shared(TypedDict, total=False):
    model: Annotated[str | None, _per_request("general", "A model's alias.", flag=False, http=False)]
    add_special_tokens: Annotated[
        bool | None, Option("prompt", "Whether the model's template goes around the prompt.", flag=False, http=False)
    ]
    truncate_prompt_tokens: Annotated[int | None, Option("prompt", "Keep only the prompt's last tokens.", (1, MAX_INT))]
    truncation_side: Annotated[
        Literal["left", "right"] | None, Option("prompt", "The end that truncation cuts.", flag=False, http=False)
    ]
    adapters: Annotated[
        str | Sequence[str | Mapping[str, Any]] | None,
        Option("general", "LoRA adapters: names, or each with a name, a scale and a stage.", max_entries=8),
    ]
    # vLLM's priority counts the other way, so the HTTP routes have none.
    priority: Annotated[int | None, Option("routing", "Higher goes first.", (-1000, 1000), http=False)]
    cache_salt: Annotated[str | None, _per_request("routing", "Only requests with equal salts share cached state.")]
    request_id: Annotated[str | None, _per_request("routing", "Names the request in the logs.", flag=False, http=False)]
    data_parallel_rank: Annotated[int | None, _per_request("routing", "The replica to use, from 0.", http=False)]
    trace_headers: Annotated[Mapping[str, str] | None, _api_only("routing", "Sent as the call's metadata.")]


class EmbedOptions(_Shared, total=False):
    """The fields of `EmbedRequest`. None is unset."""

    pooling: Annotated[Literal["last", "mean"] | None, _api_only("general", "Which hidden states make the vector.")]
    normalize: Annotated[bool | None, _api_only("general", "Scale each vector to length 1.")]


class Options(_Shared, total=False):
    """The fields of `GenerateRequest`, which gateway.proto describes. None is unset."""

    seed: Annotated[int | None, _per_request("general", "Decides the sampled text and the noise.", flag=False)]
    system: Annotated[
        str | None,
        Option("prompt", "Takes the place of the model's system prompt.", max_bytes=MAX_TEXT_BYTES, http=False),
    ]
    parse_special_tokens: Annotated[
        bool | None, _per_request("prompt", "Read the special tokens that the prompt spells.", flag=False, http=False)
    ]
    messages: Annotated[
        Sequence[Mapping[str, Any]] | None,
        _per_request("prompt", "A conversation. Each turn has a role, a content and any images.", max_entries=10_000),
    ]
    prompt_token_ids: Annotated[Sequence[int] | None, _api_only("prompt", "The prompt as ids.", max_entries=1 << 20)]
    prompt_embeds: Annotated[Any, _api_only("prompt", "The prompt as embeddings: a numpy array or a torch tensor.")]
    images: Annotated[
        Sequence[ImageData | Mapping[str, Any]] | None,
        _per_request("general", "Pictures to edit or to ask about. A mapping has data, a uuid or both."),
    ]

    temperature: Annotated[float | None, Option("sampling", "For the text; 0 is greedy.", (0, 100))]
    top_k: Annotated[int | None, Option("sampling", "Sample among this many tokens; 0 is all.", (0, MAX_INT))]
    top_p: Annotated[
        float | None, Option("sampling", "Sample among the tokens that have this much of the probability.", (0, 1))
    ]
    min_p: Annotated[float | None, Option("sampling", "Drop the tokens below this share of the likeliest.", (0, 1))]
    repetition_penalty: Annotated[
        float | None, Option("sampling", "Above 1, it discourages the tokens so far.", (0.01, 100))
    ]
    logprobs: Annotated[
        int | None, Option("sampling", "Report log-probabilities, with this many alternatives.", (0, 20), http=False)
    ]

    mode: Annotated[Mode | None, Option("image", "What the model writes before it draws.", http=False)]
    size: Annotated[str | None, Option("image", "WIDTHxHEIGHT, or auto. The model takes its nearest ratio.")]
    steps: Annotated[
        int | None, Option("image", "Denoise steps.", (1, 1000), http="num_inference_steps", label="Steps")
    ]
    guidance: Annotated[
        float | None,
        Option(
            "image", "Classifier-free guidance; 1 or less is none.", (0, 100), http="guidance_scale", label="Guidance"
        ),
    ]
    true_cfg_scale: Annotated[
        float | None,
        Option("image", "For FLUX.1 with a negative prompt: the real guidance beside its built-in one.", (0, 100)),
    ]
    shift: Annotated[
        float | None, Option("image", "A fixed shift of the noise levels, in place of the model's own.", (0.01, 100))
    ]
    empty_negative_prompt: Annotated[bool | None, _api_only("image", 'The same as a negative_prompt of "".')]
    negative_prompt: Annotated[str | None, Option("image", "What guidance steers away from.", max_bytes=MAX_TEXT_BYTES)]
    strength: Annotated[
        float | None,
        _per_request("image", "How much of the input picture is drawn again, up to 1.", range=(0, 1), label="Strength"),
    ]
    mask: Annotated[
        ImageData | Mapping[str, Any] | None, _per_request("image", "The part of the picture to draw again, in white.")
    ]
    keep_unmasked: Annotated[
        bool | None, _per_request("image", "Keep the pixels outside the mask exactly as they are. Default: on.")
    ]
    control: Annotated[
        Mapping[str, ImageData | Mapping[str, Any]] | None,
        _per_request("image", "A picture for each ControlNet, by its name.", max_entries=4),
    ]
    control_scale: Annotated[float | None, _per_request("image", "How strongly the ControlNets steer.", range=(0, 10))]
    options: Annotated[Mapping[str, Any] | None, Option("image", "Other arguments of a stock pipeline.")]
    n: Annotated[
        int | None, Option("image", "How many images to draw from the one text.", (1, 16), flag="-n", http=False)
    ]
    frames: Annotated[int | None, Option("image", "A video's frames.", (1, 2048), http=False, label="Frames")]
    fps: Annotated[
        float | None, Option("image", "A video's frames a second.", (1, 120), http=False, label="Frames a second")
    ]
    format: Annotated[str | None, Option("image", "png, jpeg or webp; for a video mp4, webp or png.", http=False)]
    quality: Annotated[int | None, Option("image", "For jpeg, webp and mp4. Default: 90.", (1, 100), http=False)]
    previews: Annotated[int | None, _api_only("image", "The most previews of each image.", range=(0, 100))]
    preset: Annotated[
        Literal["fast", "none"] | None, Option("image", "fast takes the settings that `baton calibrate` chose.")
    ]
    solver: Annotated[str | None, Option("image", f"One of {', '.join(SOLVERS)}. Default: own.")]
    solver_config: Annotated[Mapping[str, Any] | None, _api_only("image", "A fitted solver's steps and weights.")]
    cache_backend: Annotated[
        str | None, Option("image", f"The step cache: {BACKENDS_HELP}.", env="BATON_CACHE_BACKEND")
    ]
    cache_config: Annotated[
        Mapping[str, Any] | TypedCacheConfig | None,
        Option("image", "The step cache's settings. A typed one also names its backend."),
    ]

    max_tokens: Annotated[
        int | None, Option("stopping", "The most tokens to sample.", (1, MAX_INT), label="Max tokens")
    ]
    stop: Annotated[str | Sequence[str] | None, Option("stopping", "End the text before these.", max_entries=32)]
    stop_token_ids: Annotated[Sequence[int] | None, Option("stopping", "End the text at these.", max_entries=256)]

    additional_information: Annotated[
        Mapping[str, Any] | None, _api_only("general", "Tensors and lists for the stages.", max_entries=64)
    ]
    outputs: Annotated[str | Sequence[str] | None, _api_only("general", "Tensors to send back.", max_entries=16)]
    arrival_time: Annotated[float | None, _api_only("routing", "When the request reached the caller's own system.")]
    resumable: Annotated[bool | None, _api_only("general", "Hold the request's state for a follow-up.")]
    resume: Annotated[str | None, _api_only("general", "The resume_token of the request to continue.")]


def _read_rows(kind: type) -> dict[str, Option]:
    rows = {}
    for name, annotation in kind.__annotations__.items():
        declared, option = get_args(annotation)
        types = [one for one in get_args(declared) if one is not type(None)]
        is_scalar = len(types) == 1 and (types[0] in (int, float, str, bool) or get_origin(types[0]) is Literal)
        rows[name] = replace(option, scalar=types[0]) if is_scalar else option
    return rows


OPTIONS = _read_rows(Options)
EMBED_OPTIONS = _read_rows(EmbedOptions)


def names_in(*groups: Group) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.group in groups]


def json_or_text(text: str) -> Any:
    """Reads a value of `options` from a flag or a form, where all is text. What is not JSON is a string."""
    try:
        return json.loads(text, parse_constant=str)  # NaN and Infinity are no JSON
    except (ValueError, RecursionError):
        return text


def range_of(name: str) -> tuple[float, float]:
    limits = OPTIONS[name].range
    assert limits
    return limits
