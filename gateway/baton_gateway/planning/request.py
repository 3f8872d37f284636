"""A request, checked against the limits and against its pipeline."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from baton.config import information
from baton.config.geometry import Geometry
from baton.config.limits import MODES, PROMPT_FIELDS, parse_format, parse_size
from baton.config.options import names_in
from baton.config.request_checks import check_limits
from baton.config.solvers import solver_name
from baton.config.step_caches import backend_name, read_struct
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.rpc.tensors import read_floats
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import DitInfo
from baton_gateway.planning.resume import ResumeToken

Tokens = list[int] | NDArray[np.float32]  # ids, or embeddings [tokens, width]
# The system prompts that a checkpoint may bring, as vLLM-Omni's clients name them.
SystemName = Literal["dynamic", "en_unified", "en_vanilla", "en_recaption", "en_think_recaption"]

_MODE_NAMES = {number: name for name, number in MODES.items()}
SAMPLING = names_in("sampling")
_IMAGE_OPTIONS = names_in("image")
_OUTPUTS = {"hidden_states": "ar", "latents": "dit", "trajectory": "dit"}  # with the kind of stage that has each


@dataclass(frozen=True)
class Turn:
    role: str
    content: str | Tokens
    images: dict[str, pb.InputImage]  # by their fields


@dataclass(frozen=True)
class Truncation:
    tokens: int
    from_left: bool

    @classmethod
    def of(cls, message: pb.GenerateRequest | pb.EmbedRequest) -> "Truncation | None":
        tokens = message.truncate_prompt_tokens
        return cls(tokens, message.truncation_side != "right") if tokens else None

    def cut(self, tokens: Tokens, keep: int) -> Tokens:
        return tokens[-keep:] if self.from_left else tokens[:keep]


@dataclass(frozen=True)
class TemplateOptions:
    """What the HTTP API can ask of a template, and `GenerateRequest` cannot."""

    plain: bool = False  # the tokenizer's special tokens, and no chat template
    continue_final_message: bool = False  # the last message is left open, and no new turn starts
    system_name: str | None = None  # one of the checkpoint's own system prompts
    mask_by_alpha: bool = False  # OpenAI's rule: the mask's transparent part is redrawn
    seconds: float | None = None  # a video's length, in place of its frames
    lenient: bool = False  # a true_cfg_scale or a prompt that the model has no use for gets a notice, and no error


@dataclass(frozen=True)
class Request:
    """A request that has passed the checks. None leaves the choice to the model."""

    turns: list[Turn]  # without a leading system message. A prompt is one user's turn
    field: str  # where the turns came from
    options: dict[str, Any]  # the message's fields that are set, by name
    seed: int
    system: str | None
    truncation: Truncation | None
    add_special_tokens: bool | None
    mode: str | None
    size: tuple[int, int] | None  # width, height
    steps: int | None
    guidance: float | None
    true_cfg_scale: float | None
    sampling: dict[str, Any]  # the given fields of `Sampling`
    max_tokens: int | None
    stop_token_ids: list[int]
    stop: list[str]
    cache_salt: str
    negative_prompt: str  # empty for one that is only white space
    output: dict[str, Any]  # the fields of `DitWork` that pass through as they are
    latents_shape: tuple[int, ...] | None  # of the given initial latents, with or without an axis for the images
    cache_backend: str
    cache_config: dict[str, Any]
    hidden_states: bool
    resumable: bool
    resume: ResumeToken | None
    template: TemplateOptions = TemplateOptions()
    dit_info: DitInfo | None = None  # what the DiT stage's workers say of their model

    def longest_field(self, prompt_tokens: int) -> str:
        """Returns the field to name in the error for a prompt that is too long."""
        system, own = len(self.system or ""), sum(len(turn.content) for turn in self.turns)
        if self.has_images and 2 * (system + own) < prompt_tokens:
            return "images"
        return "system" if system > own else self.field

    @property
    def geometry(self) -> Geometry:
        assert self.dit_info
        reported = self.dit_info.geometry
        return Geometry(tuple(reported.leading), reported.scale, reported.size_multiple)

    @property
    def latent_shape(self) -> tuple[int, ...] | None:
        """The shape of one image's initial latents, when the request gives them."""
        if self.latents_shape is None:
            return None
        return information.shape_of_one(self.latents_shape, self.geometry.rank, self.output["n"])

    @property
    def session_tokens(self) -> int:
        return self.resume.length if self.resume else 0

    @property
    def images(self) -> dict[str, pb.InputImage]:
        """The pictures of all the turns, by their fields."""
        return {field: image for turn in self.turns for field, image in turn.images.items()}

    @property
    def files(self) -> dict[str, pb.InputImage]:
        """Those, the mask and the ControlNets' pictures."""
        mask = {"mask": self.options["mask"]} if "mask" in self.options else {}
        control = {f"control.{name[:64]}": image for name, image in self.options.get("control", {}).items()}
        return self.images | mask | control

    @property
    def has_images(self) -> bool:
        return any(turn.images for turn in self.turns)


def random_seed() -> int:
    """Returns a seed that is small enough for any language's integers."""
    return secrets.randbits(31)


def check_request(message: pb.GenerateRequest, pipeline: Pipeline) -> Request:
    given = {field.name: value for field, value in message.ListFields()}
    check_limits(message)
    if given.pop("empty_negative_prompt", False) and pipeline.draws:
        given.setdefault("negative_prompt", "")
    _check_against(pipeline, message, given)
    field = next((name for name in PROMPT_FIELDS if name in given), "prompt")
    turns, system = _turns(message, field), given.get("system")
    if turns[0].role == "system":
        system = message.messages[0].content
        if turns.pop(0).images or not turns:
            raise invalid("messages", "need a message to answer after the system message, which takes no images")
    _check_template(message, field, system)
    latents = information.initial_latents(message.additional_information)
    return Request(
        turns=turns,
        field=field,
        options=given,
        seed=given.get("seed", random_seed()),
        system=system,
        truncation=Truncation.of(message),
        add_special_tokens=given.get("add_special_tokens"),
        mode=_MODE_NAMES.get(message.mode),
        size=parse_size(message.size),
        steps=_steps(message, given.get("steps")),
        guidance=given.get("guidance"),
        true_cfg_scale=given.get("true_cfg_scale"),
        sampling={name: given[name] for name in SAMPLING if name in given},
        max_tokens=given.get("max_tokens"),
        stop_token_ids=list(message.stop_token_ids),
        stop=list(message.stop),
        cache_salt=message.cache_salt,
        negative_prompt=message.negative_prompt if message.negative_prompt.strip() else "",
        output={
            "n": given.get("n", 1),
            "format": parse_format(message.format),
            "quality": given.get("quality", 90),
            "previews": message.previews,
            "additional_information": message.additional_information,
            "emit_latents": "latents" in message.outputs,
            "emit_trajectory": "trajectory" in message.outputs,
            "solver": solver_name(message.solver),
            "solver_config": read_struct(message.solver_config, "solver_config") or None,
        },
        latents_shape=None if latents is None else latents.shape,
        cache_backend=message.cache_backend,
        cache_config=read_struct(message.cache_config),
        hidden_states="hidden_states" in message.outputs,
        resumable=message.resumable,
        resume=ResumeToken.parse(message.resume) if message.resume else None,
    )


def _check_against(pipeline: Pipeline, message: pb.GenerateRequest, given: dict[str, Any]) -> None:
    kinds = {stage.kind for stage in pipeline.stages}
    if "dit" not in kinds:
        wanted = {"cache_backend": backend_name(message.cache_backend), "cache_config": message.cache_config}
        for name in _IMAGE_OPTIONS:
            if wanted.get(name, name in given):
                raise invalid(name, f"applies to images, and pipeline {pipeline.name} writes only text")
    elif message.stop:
        raise invalid("stop", f"applies to text, and pipeline {pipeline.name} draws; use stop_token_ids or max_tokens")
    elif message.resumable or message.resume:
        problem = f"applies to text, and pipeline {pipeline.name} draws; to go on from a picture, send it in images"
        raise invalid("resume" if message.resume else "resumable", problem)
    if message.parse_special_tokens and pipeline.draws:
        raise invalid("parse_special_tokens", f"applies to text, and pipeline {pipeline.name} draws")
    if "ar" not in kinds:
        for name, needs_ar in (
            ("mode", message.mode in (pb.MODE_RECAPTION, pb.MODE_THINK)),
            ("temperature", message.temperature > 0),
            *((name, name in given) for name in names_in("sampling", "stopping") if name != "temperature"),
        ):
            if needs_ar:
                raise invalid(name, f"this value needs an AR stage, and pipeline {pipeline.name} has none")
    outputs = [name for name, kind in _OUTPUTS.items() if kind in kinds]
    if unknown := [name for name in message.outputs if name not in outputs]:
        raise invalid("outputs", f"pipeline {pipeline.name} has no {unknown[0][:40]!r}; it has {', '.join(outputs)}")
    information.check_keys(message.additional_information, information.DIT_KEYS if pipeline.draws else ())


def _turns(message: pb.GenerateRequest, field: str) -> list[Turn]:
    def named(prefix: str, images: Sequence[pb.InputImage]) -> dict[str, pb.InputImage]:
        return {f"{prefix}images[{number}]": image for number, image in enumerate(images)}

    if field == "messages":
        turns = [Turn(m.role, m.content, named(f"messages[{i}].", m.images)) for i, m in enumerate(message.messages)]
        turns[-1].images.update(named("", message.images))
        return turns
    content: str | Tokens = list(message.prompt_token_ids) if field == "prompt_token_ids" else message.prompt
    if field == "prompt_embeds":
        content = read_floats(field, message.prompt_embeds)
        if content.ndim != 2 or not len(content):
            raise invalid(field, f"must have the shape [tokens, width], got {list(content.shape)}")
    return [Turn("user", content, named("", message.images))]


def _check_template(message: pb.GenerateRequest, field: str, system: str | None) -> None:
    if message.HasField("add_special_tokens") and not message.add_special_tokens and (system or field == "messages"):
        raise invalid("add_special_tokens", "is false, and messages and a system prompt need the model's template")
    if message.parse_special_tokens and field != "prompt":
        raise invalid("parse_special_tokens", f"is for prompt, and would do nothing with {field}")
    if message.resume and system is not None:
        raise invalid("system", "cannot go with resume, since the sequence has begun")


def _steps(message: pb.GenerateRequest, steps: int | None) -> int | None:
    """Returns the number of steps. Given sigmas decide it, and `steps` must then agree with them."""
    sigmas = information.sigmas_of(message.additional_information)
    if not sigmas:
        return steps
    if message.HasField("shift"):
        raise invalid("shift", "would do nothing, since the sigmas are given")
    if steps not in (None, len(sigmas) - 1):
        raise invalid("steps", f"is {steps}, and the sigmas make {len(sigmas) - 1}")
    return len(sigmas) - 1
