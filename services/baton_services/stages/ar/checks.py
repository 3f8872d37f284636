"""The checks that an AR worker makes before it takes a request."""

import math

from baton.errors import check_range, invalid
from baton.v1.stage_pb2 import ArWork
from baton_services.kv.row import BLOCK_SIZE, blocks_for
from baton_services.models.interfaces import SequenceModel
from baton_services.stages.prompt import check_ids


def context_tokens(model: SequenceModel, blocks: int, rows: int = 1) -> int:
    return min(model.context_length, blocks // rows * BLOCK_SIZE)


def token_budget(work: ArWork, model: SequenceModel, blocks: int) -> int:
    """Checks the work, and returns the most tokens that it may sample. Alone, it then fits a store of `blocks`."""
    sampling = work.sampling
    for name, highest in (("temperature", math.inf), ("top_k", math.inf), ("top_p", 1), ("min_p", 1), ("logprobs", 99)):
        check_range(name, getattr(sampling, name), 0, highest)
    if sampling.HasField("repetition_penalty"):
        check_range("repetition_penalty", sampling.repetition_penalty, 1e-3, 1e3)
    check_range("max_tokens", work.max_tokens, 0, math.inf)
    check_ids("blank_id", [work.blank_id], model.vocab_size)
    if unknown := set(work.send) - {"kv", "token_ids"}:
        raise invalid("send", f"an AR stage has kv and token_ids, and no {min(unknown)[:40]!r}")
    check_ids("replay", work.replay, model.vocab_size)

    known = work.resume.length + len(work.prompt.ids) + _check_script(work, model)
    unconditional = len(work.prompt.unconditional_ids)
    if unconditional and (work.hold_as or work.HasField("resume")):
        raise invalid("resume", "is for a sequence of one row")
    if not work.HasField("blank_id") and unconditional:  # a negative prompt, which grows only by the choices
        blocks -= blocks_for(unconditional + sum(step.HasField("choose") for step in work.script))
        if blocks < 1:
            raise invalid(
                "negative_prompt", f"makes {unconditional} tokens, more than the AR worker's memory (kv_size) holds"
            )
    elif unconditional not in (0, len(work.prompt.ids)):
        raise invalid("unconditional_ids", f"has {unconditional} tokens, and ids has {len(work.prompt.ids)}")
    rows = 2 if unconditional and work.HasField("blank_id") else 1
    context = context_tokens(model, blocks, rows)
    holder = "the model's context" if context == model.context_length else "the AR worker's memory (kv_size)"
    room = context - known
    if room < min(work.max_tokens, 1):
        raise invalid("prompt", f"makes {known} tokens with the template, and {holder} holds {context} with the output")
    if work.max_tokens > room and not work.shrink_to_fit:
        raise invalid("max_tokens", f"is {work.max_tokens}; after this prompt {holder} has room for {room}")
    return min(work.max_tokens, room)


def _check_script(work: ArWork, model: SequenceModel) -> int:
    """The most tokens that the script adds beside those that count against `max_tokens`."""
    added = 0
    for number, step in enumerate(work.script, 1):
        match step.WhichOneof("kind"):
            case "force":
                check_ids("force.ids", step.force.ids, model.vocab_size)
                added += len(step.force.ids)
            case "sample":
                check_ids("stop_token_ids", step.sample.stop_ids, model.vocab_size)
                check_ids("sample", [step.sample.closing_id, *step.sample.banned_ids], model.vocab_size)
                check_range("sample.id_limit", step.sample.id_limit, 0, model.vocab_size)
                if step.sample.HasField("closing_id") or number < len(work.script):
                    added += 1
            case "choose" if step.choose.ids:
                check_ids("choose.ids", step.choose.ids, model.vocab_size)
                added += 1
            case "cut":
                check_range("cut.start", step.cut.start, 1, model.context_length)
            case _:
                raise invalid("script", "has an empty instruction")
    return added
