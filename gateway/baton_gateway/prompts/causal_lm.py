"""Prompts for transformers' causal language models, with the model's own tokenizer class and chat template."""

import json
import logging
import re
import secrets
from typing import Any

import transformers
from tokenizers import Tokenizer as Backend

from baton.checkpoint import Checkpoint
from baton.errors import invalid, summary, unusable
from baton.limits import MAX_INT, NO_ID
from baton.topology import Pipeline
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork, Instruction, Sample
from baton_gateway.prompts import Work
from baton_gateway.prompts.sequence import Sequence, truncated
from baton_gateway.request import Request, Turn
from baton_gateway.sampling import SamplingDefaults
from baton_gateway.tokenizer import TextStream


class _Defaults(SamplingDefaults):
    eos_token_id: int | list[int] | None = None
    suppress_tokens: tuple[int, ...] = ()


class _Escaper:
    """Keeps users' text from spelling a special token, in a template that is tokenized as a whole.

    A secret mark goes inside each special token that the text spells. A tokenizer looks for special tokens before it
    normalizes, and this one's normalizer takes the marks out again.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._mark = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        definition = json.loads(backend.to_str())
        specials = [token for token in definition["added_tokens"] if token["special"]]
        self.special_ids = frozenset(token["id"] for token in specials)
        spellings = "|".join(re.escape(token["content"]) for token in specials)
        self._starts = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)  # a lookahead, since two may overlap
        for token in specials:
            token["normalized"] = False
        unmark = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        steps = [unmark, *filter(None, [definition["normalizer"]])]
        self._unmarking = Backend.from_str(
            json.dumps(definition | {"normalizer": {"type": "Sequence", "normalizers": steps}})
        )

    def escape(self, text: str) -> str:
        return self._starts.sub(lambda first: first[0] + self._mark, text)

    def encode(self, text: str) -> list[int]:
        backend = self._unmarking if self._mark in text else self._backend
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # it frees the GIL


class Prompter:
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        transformers.logging.set_verbosity(logging.CRITICAL)  # its lines are not JSON
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**checkpoint.source)
            self._backend: Backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # the library raises many kinds
            raise unusable(f"the tokenizer of model {checkpoint.name!r} cannot be loaded: {summary(error)}") from error
        if self._backend.get_vocab_size(with_added_tokens=False) <= len(self._tokenizer.all_special_ids):
            raise unusable(f"model {checkpoint.name!r} has no tokenizer files")  # transformers made up an empty one
        self._backend.no_truncation()
        self._backend.no_padding()
        self._escaper = _Escaper(self._backend)
        file = "generation_config.json" if checkpoint.find("generation_config.json") else "config.json"
        self._defaults = checkpoint.parse(file, _Defaults)
        ends = self._tokenizer.eos_token_id if self._defaults.eos_token_id is None else self._defaults.eos_token_id
        self._stop_ids = [ends] if isinstance(ends, int) else ends or []
        self.tasks = ["text", *["chat"] * bool(self._tokenizer.chat_template), "embed"]
        sample = self._backend.encode("a")
        first, stop = sample.special_tokens_mask.index(0), len(sample) - sample.special_tokens_mask[::-1].index(0)
        self.frame = sample.ids[:first], sample.ids[stop:]
        self.sizes: list[tuple[int, int]] = []
        self.part_after: dict[int, pb.TextPart] = {}

    def encode(self, text: str) -> list[int]:
        return self._escaper.encode(self._escaper.escape(text))

    def work(self, request: Request) -> Work:
        is_text = request.field in ("prompt", "messages")
        framed = is_text if request.add_special_tokens is None else request.add_special_tokens
        chats, turns = framed and "chat" in self.tasks, truncated(request.turns, request.truncation, self.encode)
        sequence = self._chat(request, turns) if chats else self._plain(request, turns[0], framed)
        sample = Sample(stop_ids=self._stop_ids + request.stop_token_ids, banned_ids=self._defaults.suppress_tokens)
        ar = ArWork(
            prompt=sequence.prompt(request.cache_salt),
            script=[Instruction(sample=sample)],
            sampling=self._defaults.under(request),
            max_tokens=request.max_tokens or MAX_INT,
            shrink_to_fit=request.max_tokens is None,
        )
        continued = None if chats else [id_ for id_ in sequence.ids[-8:] if id_ != NO_ID] or self.encode("a")
        text = TextStream(self._backend, {*self._escaper.special_ids, *self._stop_ids}, continued)
        return Work(ar, None, request.held_tokens + len(sequence), text, pb.TEXT_PART_ANSWER)

    def _plain(self, request: Request, turn: Turn, framed: bool) -> Sequence:
        if request.system and "chat" in self.tasks:
            raise invalid("system", f"needs the chat template, which {request.field} gets with add_special_tokens")
        if request.system:
            raise invalid("system", "this model has no chat template, so put that text in the prompt")
        sequence, (before, after) = Sequence(), self.frame if framed and not request.resume else ([], [])
        sequence.add(before)
        sequence.add_content(self.encode(turn.content) if isinstance(turn.content, str) else turn.content)
        sequence.add(after)
        return sequence

    def _chat(self, request: Request, turns: list[Turn]) -> Sequence:
        """The template gets a mark in place of what is not text: the held answer, and one turn's ids or embeddings."""
        held, given = secrets.token_hex(16), secrets.token_hex(16)
        pairs = [("system", self._escaper.escape(request.system))] if request.system is not None else []
        pairs += [("user", "a"), ("assistant", held)] * bool(request.resume)
        pairs += [(t.role, self._escaper.escape(t.content) if isinstance(t.content, str) else given) for t in turns]
        messages = [{"role": role, "content": content} for role, content in pairs]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            field = "system" if request.field == "prompt" and request.system is not None else request.field
            raise invalid(field, f"the model's chat template refuses this: {summary(error)[:200]}") from error
        if request.resume and held not in text:
            raise invalid("resume", "the model's chat template leaves earlier answers out")
        sequence, (first, *others) = Sequence(), text.rpartition(held)[2].split(given)
        sequence.add(self._escaper.encode(first))
        for piece in others:
            sequence.add_content(next(turn.content for turn in turns if not isinstance(turn.content, str)))
            sequence.add(self._escaper.encode(piece))
        return sequence
