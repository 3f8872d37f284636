"""One request in the AR worker: its rows, and the script that continues them."""

from collections import deque

import grpc
import torch
from torch import Tensor

from baton.errors import BatonError, invalid
from baton.v1.stage_pb2 import HIDDEN_ALL, HIDDEN_LAST, ArWork, Cut, Sample, Tokens
from baton_services.backends.sampling import Pick, PickRequest, Sampler
from baton_services.kv.encoder_cache import token_ids_of
from baton_services.kv.row import BLOCK_SIZE, LoraSelection, Row
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import SequenceModel
from baton_services.runtime.engine import Job
from baton_services.runtime.fair_queue import size_class
from baton_services.stages.ar.checks import token_budget
from baton_services.stages.ar.sessions import SessionStore
from baton_services.stages.ar.speculation import Drafter
from baton_services.stages.prompt import rows_of
from baton_services.transfer.copies import Download
from baton_services.transfer.tensors import to_raw
from baton_services.transfer.wire import NamedTensor

_STATE_TOKENS = 512  # the most tokens of state in one event, which bounds an outbox's memory


def _closing(step: Sample) -> list[int]:
    return [step.closing_id] if step.HasField("closing_id") else []


class ArJob(Job[Tokens | NamedTensor | Tensor]):
    """Among its events, plain tensors are hidden states for the client, and named ones go to the next stage."""

    def __init__(
        self,
        work: ArWork,
        model: SequenceModel,
        store: KvStore,
        priority: int,
        loras: LoraSelection,
        sessions: SessionStore,
    ) -> None:
        super().__init__(priority)
        self._budget = token_budget(work, model, store.capacity)
        self._sessions = sessions
        if work.HasField("resume"):
            self.rows = self._continued(work, model, loras)
        else:
            self.rows = rows_of(work.prompt, model, loras)
        if work.hidden:
            self.rows[0].hidden_from = len(self.rows[0].ids) - 1 if work.hidden == HIDDEN_LAST else work.resume.length
        self.lane = (size_class(len(work.prompt.ids)), size_class(self._budget))
        self._hidden_sum: Tensor | float = 0.0
        self.resident = False  # it has been given room, and not been pre-empted since
        self.truncated = False
        self._work = work
        self._model = model
        self._store = store
        self._sampler = Sampler(work.sampling, len(self.rows[0].ids))
        self._drafter = Drafter()
        self._script = deque(work.script)
        self._tokens = Tokens()  # the next event
        self._replay = deque(work.replay)
        self._generated: list[int] = []  # the tokens of all its events, with the replayed ones
        self._owes_token_ids = "token_ids" in work.send
        self._sends_kv = "kv" in work.send
        self._sent = [0] * len(self.rows)  # for each row, the tokens whose state has left
        self._written = self.rows if work.HasField("blank_id") else self.rows[:1]  # a negative prompt gets no text
        self._run_known_instructions()
        if work.hold_as:
            self._sessions.open(work.hold_as, self.rows[0], self._budget)

    @property
    def width(self) -> int:
        return max(1, self.rows[0].pending)

    def _continued(self, work: ArWork, model: SequenceModel, loras: LoraSelection) -> list[Row]:
        previous, length = self._sessions.find(work.resume), work.resume.length
        rows = rows_of(work.prompt, model, loras, Row(previous.ids[:length], features=previous.features))
        if rows[0].root != previous.root:
            raise invalid("resume", "needs the cache_salt and the adapters of the request that it continues")
        rows[0].source = previous
        rows[0].num_inherited_tokens = length
        return rows

    def take_hidden(self, hidden: Tensor) -> None:
        """Emits or pools the hidden states [the tokens of a pass, width]."""
        row = self.rows[0]
        if not hidden.isfinite().all():
            raise FloatingPointError("the model's hidden states are not finite")
        if self._work.hidden in (HIDDEN_ALL, HIDDEN_LAST):
            self.outbox.append(hidden)
            return
        self._hidden_sum = hidden.sum(0, keepdim=True) + self._hidden_sum
        if not row.pending:
            self.outbox.append(self._hidden_sum / len(row.ids))

    def pick_request(self) -> PickRequest:
        """What the script asks of the first row's logits."""
        step = self._script[0]
        choices = [self._replay[0]] if self._replay else step.choose.ids
        return PickRequest(self._sampler, self.rows[0].ids, step.sample, choices)

    def draft(self, limit: int, min_chance: float) -> list[int]:
        """Guesses at the tokens after the next pass's, if the script samples them."""
        if not (self._script and self._script[0].HasField("sample")) or self._replay or self._work.hidden:
            return []
        return self._drafter.draft(self.rows[0].ids, min(limit, self._budget - 1), min_chance)

    def take_drafted(self, pick: Pick | None, drafted: int) -> bool:
        """Takes a pick. Returns whether it is the drafted token, and the same instruction wants another after it."""
        row, instructions = self.rows[0], len(self._script)
        self.take_pick(pick)
        if self.finished or len(self._script) != instructions or row.ids[-1] != drafted:
            return False
        self._store.commit(row, len(row.ids))
        self._emit_tokens()  # an event has one sampled token at most
        return True

    def take_pick(self, pick: Pick | None) -> None:
        if pick is None:
            self.finish(BatonError(grpc.StatusCode.INTERNAL, "the model's logits are not finite"))
            return
        self._take(pick.token)
        if pick.logprob is not None and self.rows[0].ids[-1] == pick.token:
            self._tokens.logprob.CopyFrom(pick.logprob)
        self._run_known_instructions()

    def emit(self) -> None:
        """Puts this step's events in the outbox, and finishes the job when nothing is left to do."""
        self.steps_run += 1
        self._emit_tokens()
        if self._owes_token_ids and not self._script:
            self._owes_token_ids = False
            ids = torch.tensor(self._image_token_ids() + self._generated, dtype=torch.int32)
            self.outbox.append(NamedTensor("token_ids", 0, 0, to_raw(ids)))
        if self._sends_kv:
            self._emit_kv()
            complete = self._sent == [len(row.ids) for row in self.rows]
        else:  # an answer's last token needs no pass. With no script, the prefill is the whole work
            complete = bool(self._work.script) or not self.rows[0].pending
        if complete and not self._script:
            self.finish()

    def _emit_tokens(self) -> None:
        if self._tokens.ids:
            self.outbox.append(self._tokens)
            self._tokens = Tokens()

    def _image_token_ids(self) -> list[int]:
        """Those of the prompt's images, in order. No pass has asked for them if the prompt's state was cached."""
        row = self.rows[0]
        images = [placeholder.feature for placeholder in row.features if placeholder.feature.tokenizer]
        return [id_ for image in images for id_ in token_ids_of(row, image, self._model, self._store.cache).tolist()]

    def _emit_kv(self) -> None:
        for number, row in enumerate(self.rows):
            sent = self._sent[number]
            ready = min(sent + _STATE_TOKENS, row.num_computed_tokens)
            if self._script or ready < len(row.ids):  # whole blocks make few messages, and leave little for the end
                ready -= ready % BLOCK_SIZE
            if sent < ready:
                copy = Download(self._store.read(row, sent, ready))
                self.outbox.append(NamedTensor("kv", number, sent, to_raw(copy.host), None if copy.done else copy.wait))
                self._sent[number] = ready

    def preempt(self) -> None:
        """Frees the job's blocks. Its tokens stay, so it can resume by computing them again."""
        self.resident = False
        self._forget_encodings()
        for row in reversed(self.rows):
            self._store.release(row)

    def release(self) -> None:
        self.rows[0].source = None
        answered = len(self.rows[0].ids) > self._work.resume.length + len(self._work.prompt.ids)
        if self._work.hold_as and answered and not self.error:
            self._forget_encodings()
            return self._sessions.keep(self._work.hold_as, self._budget)
        if self._work.hold_as:
            self._sessions.discard(self._work.hold_as)
        self.preempt()

    def _forget_encodings(self) -> None:
        for placeholder in self.rows[0].features:
            placeholder.feature.forget_encoding()

    def _take(self, token: int) -> None:
        """Appends the picked token, and moves on in the script if that ends the instruction."""
        step = self._script[0]
        closing = _closing(step.sample)
        if step.HasField("choose"):
            self._append([token])
            for row in self.rows[len(self._written) :]:
                row.ids.append(token)
            self._script.popleft()
        elif token in step.sample.stop_ids or token in closing:
            self._append(closing or [token])
            self._script.popleft()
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
                    self._append(_closing(step.sample))
                case _ if self._replay and not self._work.hidden:  # hidden states must come as they did before
                    self._take(self._replay[0])
                    continue
                case _:
                    break
            self._script.popleft()
        self.rows[0].needs_logits = bool(self._script)
        for row in self.rows[1:]:
            row.deferred = any(step.HasField("sample") for step in self._script)

    def _append(self, ids: list[int], unconditional: list[int] | None = None, silent: bool = False) -> None:
        for row, added in zip(self._written, (ids, unconditional or ids), strict=False):
            row.ids += added
        if silent:
            return
        for token in ids:
            self._generated.append(token)
            if not self._replay:
                self._tokens.ids.append(token)
            elif self._replay.popleft() != token:
                raise invalid("replay", "does not follow the script")

    def _cut(self, cut: Cut) -> None:
        ids = self.rows[0].ids
        if cut.through_id in ids[cut.start :]:
            stop = ids.index(cut.through_id, cut.start) + 1
            for number, row in enumerate(self._written):
                row.delete(cut.start, stop)
                self._store.rewind(row, cut.start - 1)  # the next pass needs a token
                self._sent[number] = min(self._sent[number], cut.start - 1)
            self._sampler = Sampler(self._work.sampling, cut.start)
            self._drafter = Drafter()
