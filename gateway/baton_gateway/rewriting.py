"""The bridge `text2prompt`: one request becomes one for a language model, and one that draws what that has written."""

import secrets
from dataclasses import replace

from baton.errors import invalid
from baton.limits import PROMPT_FIELDS, check_limits
from baton.topology import Pipeline
from baton.v1 import gateway_pb2 as pb
from baton_gateway.prompts import Work
from baton_gateway.served_model import ServedModel

_SYSTEM = "Rewrite the user's request as one detailed description of a picture. Answer with the description alone."
_MAX_TOKENS = 256
_WRITING = {*PROMPT_FIELDS, "system", "max_tokens", "stop", "stop_token_ids", "logprobs", "add_special_tokens"}
_WRITING |= {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "truncate_prompt_tokens",
    "truncation_side",
}
_BOTH = {"seed", "priority", "cache_salt"}


def divide(
    message: pb.GenerateRequest, writer: ServedModel, rest: Pipeline
) -> tuple[pb.GenerateRequest, pb.GenerateRequest]:
    """The second has a stand-in for its prompt."""
    check_limits(message)
    if message.mode == pb.MODE_THINK:
        raise invalid("mode", f"pipeline {rest.name} has the modes recaption and direct")
    given = {field.name: value for field, value in message.ListFields()} | {"mode": pb.MODE_DIRECT}
    given.setdefault("seed", secrets.randbits(31))
    writing = pb.GenerateRequest(**{name: value for name, value in given.items() if name in _WRITING | _BOTH})
    drawing = pb.GenerateRequest(prompt="a", **{name: value for name, value in given.items() if name not in _WRITING})
    stage, templated = writer.pipeline.stages[0], writing.prompt or writing.messages or writing.add_special_tokens
    has_own = writing.HasField("system") or any(turn.role == "system" for turn in writing.messages[:1])
    system = _SYSTEM if stage.system is None and "chat" in writer.prompter.tasks else stage.system
    if system and templated and not has_own and given.get("add_special_tokens", True):
        writing.system = system
    return writing, drawing


def as_caption(work: Work, writer: ServedModel, writing: pb.GenerateRequest) -> Work:
    if work.ar and not writing.HasField("max_tokens"):
        work.ar.max_tokens = writer.pipeline.stages[0].max_tokens or _MAX_TOKENS
    return replace(work, first_part=pb.TEXT_PART_CAPTION)


def set_prompt(
    drawing: pb.GenerateRequest, writing: pb.GenerateRequest, text: str, writer: ServedModel
) -> tuple[str, ...]:
    """Gives any notices. A model with no chat template has continued the prompt."""
    own = writing.prompt or "".join(turn.content for turn in writing.messages[-1:])
    drawing.prompt = (text if "chat" in writer.prompter.tasks else own + text).strip()
    if drawing.prompt:
        return ()
    drawing.prompt = own
    return ("The rewriting stage wrote nothing, so the prompt is drawn as it is.",)


def merge(done: pb.Done, written: pb.Done, waited: float) -> None:
    """Both count the time that the request `waited` before it came."""
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        setattr(done.usage, name, getattr(done.usage, name) + getattr(written.usage, name))
    done.timings.stages.insert(0, written.timings.stages[0])
    done.timings.queue_s += written.timings.queue_s - waited
    done.timings.first_token_s = written.timings.first_token_s
    done.finish_reason, done.retries = written.finish_reason, done.retries + written.retries
