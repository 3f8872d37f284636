"""One module for each model family. Its `Prompter` turns a request into each stage's work, in token ids."""

import copy
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeVar

import numpy as np
from grpc import StatusCode
from numpy.typing import ArrayLike

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.topology import Pipeline
from baton.errors import BatonError
from baton.rpc.tensors import RawTensor, to_message
from baton.v1.gateway_pb2 import TEXT_PART_UNSPECIFIED, TextPart
from baton.v1.stage_pb2 import ArWork, DitInfo, DitWork, EncoderWork, NamedValues, Prompt, VideoFormat
from baton_gateway.planning.request import Request
from baton_gateway.streaming.detokenizer import TextStream
from baton_gateway.streaming.thoughts import Thoughts

StageWork = ArWork | EncoderWork | DitWork | VideoFormat
Kind = TypeVar("Kind", ArWork, EncoderWork, DitWork)


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a request asks of each stage, and what the gateway needs to report on it."""

    stages: dict[str, StageWork]  # by stage id, upstream first
    prompt_tokens: int
    text: TextStream | None = None  # decodes the generated tokens, if they have text
    first_part: TextPart = TEXT_PART_UNSPECIFIED  # what the first generated tokens belong to
    thoughts: Thoughts | None = None  # tells which of them are a thought instead
    notices: tuple[str, ...] = ()
    unpadded_negative: int | None = None  # the unconditional row's length, when its ids include padding
    costly_option: str | None = None  # one of `options` that may make the request larger than its size and steps say

    @property
    def ar(self) -> ArWork | None:
        return self._last(ArWork)

    @property
    def encoder(self) -> EncoderWork | None:
        return self._last(EncoderWork)

    @property
    def dit(self) -> DitWork | None:
        return self._last(DitWork)

    @property
    def prompt(self) -> Prompt:
        """The prompt of the first stage."""
        return next(work.prompt for work in self.stages.values() if not isinstance(work, VideoFormat))

    @property
    def negative_tokens(self) -> int:
        return len(self.prompt.unconditional_ids) if self.unpadded_negative is None else self.unpadded_negative

    def copy_with_seed(self, seed: int) -> "Work":
        work = copy.deepcopy(self)
        for stage in work.stages.values():
            if isinstance(stage, ArWork):
                stage.sampling.seed = seed
            elif not isinstance(stage, VideoFormat):
                stage.seed = seed
        return work

    def _last(self, kind: type[Kind]) -> Kind | None:
        """The work of the last stage of this kind."""
        return next((work for work in reversed(self.stages.values()) if isinstance(work, kind)), None)


def by_stage(pipeline: Pipeline, works: Iterable[StageWork]) -> dict[str, StageWork]:
    """Pairs the works, upstream first, with the stages' ids. A stack file may have chosen those."""
    return {stage.id: work for stage, work in zip(pipeline.chain, works, strict=True)}


def named_values(**arrays: ArrayLike) -> NamedValues:
    """One guidance row's inputs for the family's own model. The model's `reads` describes them."""
    return NamedValues(tensors={name: to_message(RawTensor.of(np.asarray(array))) for name, array in arrays.items()})


class BasePrompter:
    """A family's class inherits from this, and keeps the defaults that fit it."""

    tasks: list[str]
    sizes: Sequence[tuple[int, int]] = ()  # the (width, height) that it draws. Empty is any
    part_after: Mapping[int, TextPart] = MappingProxyType({})  # the tags that change what the next text belongs to
    system_names: Sequence[str] = ()  # the checkpoint's own system prompts
    bos_eos_ids: tuple[list[int], list[int]] = ([], [])  # the tokenizer's special tokens, before and after a text
    special_tokens: Sequence[str] = ()  # the spellings that `encode_special` reads

    def tasks_with(self, dit: DitInfo) -> list[str]:
        """The tasks, for a family in which they depend on what its DiT workers report."""
        return self.tasks

    def sizes_with(self, dit: DitInfo) -> Sequence[tuple[int, int]]:
        return self.sizes

    def encode(self, text: str) -> list[int]:
        """Tokenizes a user's text, with no special tokens. Only the task "embed" needs it."""
        raise NotImplementedError

    def encode_special(self, text: str) -> list[int]:
        """Tokenizes a text, and reads the special tokens that it spells."""
        return self.encode(text)

    def guidance_scales(self, request: Request) -> tuple[float | None, ...]:
        """The request's scales of guidance, with the model's defaults filled in. They only need to compare equal."""
        return request.guidance, request.true_cfg_scale

    def work(self, request: Request) -> Work:
        """With `request.resume`, the prompt has only the new tokens, and `prompt_tokens` counts the held ones too."""
        raise NotImplementedError


class NoTrueCfg(BatonError):
    def __init__(self) -> None:
        problem = "true_cfg_scale: is for FLUX.1 and Qwen-Image; this model has one scale of guidance"
        super().__init__(StatusCode.INVALID_ARGUMENT, problem, "true_cfg_scale")


def refuse_true_cfg_scale(request: Request) -> None:
    if request.true_cfg_scale is not None:
        raise NoTrueCfg


def load_prompter(checkpoint: Checkpoint, pipeline: Pipeline) -> BasePrompter:
    return pkgutil.resolve_name(detect_family(checkpoint).prompter)(checkpoint, pipeline)
