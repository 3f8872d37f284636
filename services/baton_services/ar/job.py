"""One request in the AR worker: a sequence, and the script that continues it."""

import math
from collections import deque

import grpc
import torch
from torch import Tensor

from baton.errors import BatonError, check_range, invalid
from baton.v1.stage_pb2 import ArWork, Cut, Sample, Tokens
from baton_services.ar.sampling import sample
from baton_services.engine import Job
from baton_services.models.interfaces import ArModel
from baton_services.sequences import Sequence, check_ids
from baton_services.state_wire import State
from baton_services.tensors import to_raw

STATE_BATCH = 16  # state leaves in runs of this many tokens: few messages, and little left to send at the end


def _check(work: ArWork, model: ArModel) -> None:
    check_range("sampling.temperature", work.sampling.temperature, 0, math.inf)
    check_range("sampling.top_k", work.sampling.top_k, 0, math.inf)
    check_range("sampling.top_p", work.sampling.top_p, 0, 1)
    check_range("max_tokens", work.max_tokens, 0, model.context_length)
    check_ids("blank_id", [work.blank_id], model)
    longest = len(work.prompt.ids) + work.max_tokens
    for step in work.script:
        match step.WhichOneof("kind"):
            case "force":
                check_ids("force.ids", step.force.ids, model)
                longest += len(step.force.ids)
            case "sample":
                check_ids("sample", [step.sample.stop_id, step.sample.id_limit - 1, *step.sample.banned_ids], model)
                longest += step.sample.force_stop
            case "choose" if step.choose.ids:
                check_ids("choose.ids", step.choose.ids, model)
                longest += 1
            case "cut":
                check_range("cut.start", step.cut.start, 1, model.context_length)
            case _:
                raise invalid("script", "has an empty instruction")
    if longest > model.context_length:
        raise invalid("script", f"can make {longest} tokens; the model's context is {model.context_length}")


class ArJob(Job[Tokens | State]):
    def __init__(self, work: ArWork, model: ArModel) -> None:
        super().__init__()
        _check(work, model)
        self.sequence = Sequence(work.prompt, model)
        self.truncated = False
        self._work = work
        self._script = deque(work.script)
        self._budget = work.max_tokens
        self._banned: Tensor | None = None  # the current `Sample`'s
        self._new_ids: list[int] = []  # not yet in a token event
        self._sent = 0  # the tokens whose state has left
        self._run_known_instructions()

    @property
    def wants_logits(self) -> bool:
        return bool(self._script) and not self.sequence.pending

    def pick(self, logits: Tensor) -> None:
        """Makes the pick that the script waits for. logits: [vocabulary]."""
        if not math.isfinite(logits.sum()):
            self.finish(BatonError(grpc.StatusCode.INTERNAL, "the model's logits are not finite"))
            return
        step = self._script[0]
        if step.HasField("choose"):
            self._append([step.choose.ids[int(logits[list(step.choose.ids)].argmax())]])
            self._script.popleft()
        else:
            self._sample(step.sample, logits)
        self._run_known_instructions()

    def emit(self) -> None:
        """Puts out what this step made, and finishes when nothing is left to do."""
        self.steps_run += 1
        if self._new_ids:
            self.outbox.append(Tokens(ids=self._new_ids))
            self._new_ids = []
        computed, emits_state = self.sequence.computed, self._work.emit_state
        done = not self._script and not (emits_state and self.sequence.pending)
        if emits_state and (done or computed - self._sent >= STATE_BATCH):
            # A copy, since a `Cut` may overwrite these places before the handler has sent them.
            state = self.sequence.state[..., self._sent : computed, :].clone(memory_format=torch.contiguous_format)
            self.outbox.append(State(self._sent, to_raw(state)))
            self._sent = computed
        if done:
            self.finish()

    def release(self) -> None:
        del self.sequence

    def _sample(self, step: Sample, logits: Tensor) -> None:
        if self._banned is None:
            self._banned = torch.tensor([*step.banned_ids, *range(step.id_limit, len(logits))], dtype=torch.long)
            self._banned = self._banned.to(logits.device)
        token = sample(logits.index_fill(0, self._banned, -math.inf), self._work.sampling, len(self.sequence))
        if token == step.stop_id:
            self._append([token])
            self._script.popleft()
            self._banned = None
        else:
            self._append([token], unconditional=[self._work.blank_id])
            self._budget -= 1

    def _run_known_instructions(self) -> None:
        """Runs the script up to the next instruction that needs logits."""
        while self._script:
            step = self._script[0]
            match step.WhichOneof("kind"):
                case "force":
                    self._append(list(step.force.ids), silent=step.force.silent)
                case "cut":
                    self._cut(step.cut)
                case "sample" if self._budget == 0:
                    self.truncated = True
                    self._append([step.sample.stop_id] * step.sample.force_stop)
                case _:
                    return
            self._script.popleft()

    def _append(self, ids: list[int], unconditional: list[int] | None = None, silent: bool = False) -> None:
        for row, added in zip(self.sequence.rows, (ids, unconditional or ids), strict=False):
            row.extend(added)
        if not silent:
            self._new_ids += ids

    def _cut(self, cut: Cut) -> None:
        sequence = self.sequence
        if cut.through_id in sequence.rows[0][cut.start :]:
            stop = sequence.rows[0].index(cut.through_id, cut.start) + 1
            for row in sequence.rows:
                del row[cut.start : stop]
            sequence.computed = min(sequence.computed, cut.start, len(sequence) - 1)  # the next pass needs a token
            self._sent = min(self._sent, sequence.computed)
