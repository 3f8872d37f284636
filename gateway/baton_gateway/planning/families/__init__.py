"""One module for each model family. Its `Prompter` turns a request into each stage's work, in token ids."""

import importlib
from dataclasses import dataclass
from typing import Protocol

from grpc import StatusCode

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline, detect_family
from baton.errors import BatonError
from baton.v1.gateway_pb2 import TEXT_PART_UNSPECIFIED, TextPart
from baton.v1.stage_pb2 import ArWork, DitWork, EncoderWork, Prompt
from baton_gateway.planning.request import Request
from baton_gateway.planning.tokenizer import TextStream


@dataclass(frozen=True, kw_only=True)
class Work:
    ar: ArWork | None = None
    encoder: EncoderWork | None = None
    dit: DitWork | None = None
    prompt_tokens: int
    text: TextStream | None = None  # for the generated tokens, if they have any
    first_part: TextPart = TEXT_PART_UNSPECIFIED  # what the first of them belong to
    notices: tuple[str, ...] = ()
    unpadded_negative: int | None = None  # the other row's tokens, where padding is among its ids

    @property
    def by_kind(self) -> dict[str, ArWork | EncoderWork | DitWork | None]:
        return {"ar": self.ar, "encoder": self.encoder, "dit": self.dit}

    @property
    def negative_tokens(self) -> int:
        return len(self.prompt.unconditional_ids) if self.unpadded_negative is None else self.unpadded_negative

    @property
    def prompt(self) -> Prompt:
        """That of the stage that reads it."""
        first = self.ar or self.encoder or self.dit
        assert first
        return first.prompt


class Prompter(Protocol):
    tasks: list[str]
    sizes: list[tuple[int, int]]  # the (width, height) that it draws
    part_after: dict[int, TextPart]  # the tags that change what the following text belongs to
    system_names: list[str]  # the checkpoint's own system prompts
    frame: tuple[list[int], list[int]]  # the tokenizer's special tokens, before and after a text

    def encode(self, text: str) -> list[int]:
        """A user's text, with no special tokens."""

    def work(self, request: Request) -> Work:
        """With `request.resume`, the prompt has only the new tokens, and `prompt_tokens` counts the held ones too."""


class NoTrueCfg(BatonError):
    def __init__(self) -> None:
        problem = "true_cfg_scale: is for FLUX.1 and Qwen-Image; this model has one scale of guidance"
        super().__init__(StatusCode.INVALID_ARGUMENT, problem, "true_cfg_scale")


def refuse_true_cfg_scale(request: Request) -> None:
    if request.true_cfg_scale is not None:
        raise NoTrueCfg


def load_prompter(checkpoint: Checkpoint, pipeline: Pipeline) -> Prompter:
    return importlib.import_module(f"{__name__}.{detect_family(checkpoint).name}").Prompter(checkpoint, pipeline)
