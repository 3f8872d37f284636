"""The bridge `text2prompt`: one request becomes one for a language model, and one that draws what that has written."""

from dataclasses import replace
from typing import Any

from baton.config.options import names_in
from baton.config.request_checks import check_limits, has_pictures, has_prompt
from baton.errors import BatonError, check_range, invalid, unusable
from baton.v1 import gateway_pb2 as pb
from baton_gateway.planning.families import Work
from baton_gateway.planning.request import check_request, random_seed
from baton_gateway.planning.served_model import ServedModel

_SYSTEM = "Rewrite the user's request as one detailed description of a picture. Answer with the description alone."
_MAX_TOKENS = 256
_WRITING = {"prompt", *names_in("prompt", "sampling", "stopping")}
_BOTH = {"seed", "priority", "cache_salt"}


def check_writer(writer: ServedModel) -> None:
    """Tries the rewriter's system prompt at start-up. If it failed later, every request would be refused for it."""
    trial = pb.GenerateRequest(prompt="a", system=_system(writer))
    try:
        writer.prompter.work(check_request(trial, writer.pipeline))
    except BatonError as error:
        raise unusable(f'stage {writer.pipeline.stages[0].id!r}: {error}; for none, set its system to ""') from error


def _system(writer: ServedModel) -> str | None:
    own = writer.pipeline.stages[0].system
    if own is None and "chat" in writer.prompter.tasks:
        return _SYSTEM
    return own or None


def _continues(writing: pb.GenerateRequest, writer: ServedModel) -> bool:
    """Whether the rewriter continues the prompt as plain text, instead of answering it as a chat turn."""
    return "chat" not in writer.prompter.tasks or (
        writing.HasField("add_special_tokens") and not writing.add_special_tokens
    )


def is_direct(message: pb.GenerateRequest) -> bool:
    """Whether the request passes the rewriter by. One with only pictures has nothing to rewrite."""
    if message.mode:
        return message.mode == pb.MODE_DIRECT
    return has_pictures(message) and not has_prompt(message)


def split_request(
    message: pb.GenerateRequest, writer: ServedModel, rest: ServedModel
) -> tuple[pb.GenerateRequest, pb.GenerateRequest]:
    """Splits a request into one that writes and one that draws.

    The second has all the pictures, since the rewriter reads only text, and a placeholder prompt until `set_prompt`.
    """
    check_limits(message)
    if not has_prompt(message):
        raise invalid("prompt", "is empty")
    if message.mode == pb.MODE_THINK:
        raise invalid("mode", f"pipeline {rest.pipeline.name} has the modes recaption and direct")
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()} | {"mode": pb.MODE_DIRECT}
    given.setdefault("seed", random_seed())
    if field := next((name for name in ("prompt_token_ids", "prompt_embeds") if name in given), None):
        raise invalid(field, "cannot be rewritten; give text, or the mode direct")
    writing = pb.GenerateRequest(**{name: value for name, value in given.items() if name in _WRITING | _BOTH})
    drawing = pb.GenerateRequest(prompt="a", **{name: value for name, value in given.items() if name not in _WRITING})
    drawing.ClearField("images")
    drawing.images.extend([*(image for turn in message.messages for image in turn.images), *message.images])
    for turn in writing.messages:
        turn.ClearField("images")
    has_own = writing.HasField("system") or any(turn.role == "system" for turn in writing.messages[:1])
    if _continues(writing, writer):
        if writing.truncate_prompt_tokens:
            raise invalid(
                "truncate_prompt_tokens", "would do nothing: the whole prompt is drawn, with its continuation"
            )
    elif not has_own and (system := _system(writer)):
        writing.system = system
    if (rank := given.get("data_parallel_rank")) is not None:
        check_range("data_parallel_rank", rank, 0, max(1, *(len(pool.replicas) for pool in rest.fleet.pools)) - 1)
        writing.data_parallel_rank = rank % max(1, len(writer.fleet.replicas))
    return writing, drawing


def as_caption(work: Work, writer: ServedModel, writing: pb.GenerateRequest) -> Work:
    if work.ar and not writing.HasField("max_tokens"):
        work.ar.max_tokens = writer.pipeline.stages[0].max_tokens or _MAX_TOKENS
    return replace(work, first_part=pb.TEXT_PART_CAPTION)


def set_prompt(
    drawing: pb.GenerateRequest, writing: pb.GenerateRequest, text: str, writer: ServedModel
) -> tuple[str, ...]:
    """Sets the prompt of `drawing` from the text that the rewriter wrote. Returns any notices."""
    own = writing.prompt or writing.messages[-1].content
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    drawing.prompt = (own + text if _continues(writing, writer) else answer).strip()
    if drawing.prompt:
        return ()
    drawing.prompt = own
    return ("The rewriting stage wrote no answer, so the prompt is drawn as it is.",)


def merge(done: pb.Done, written: pb.Done, waited: float) -> None:
    """Adds the rewriting stage's usage and timings to `done`.

    Both include the time that the request `waited` before it arrived, which must count once.
    """
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        setattr(done.usage, name, getattr(done.usage, name) + getattr(written.usage, name))
    done.timings.stages.insert(0, written.timings.stages[0])
    done.timings.queue_s += written.timings.queue_s - waited
    done.timings.first_token_s = written.timings.first_token_s
    done.finish_reason = written.finish_reason
    done.retries += written.retries
