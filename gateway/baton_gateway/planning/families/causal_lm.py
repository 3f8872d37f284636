"""Prompts for transformers' causal language models, with the model's own tokenizer class and chat template."""

import secrets

from pydantic import BaseModel

from baton.config.checkpoint import Checkpoint
from baton.config.limits import MAX_INT
from baton.config.topology import Pipeline
from baton.errors import invalid, summary
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork, Instruction, Sample
from baton_gateway.planning.families import BasePrompter, Work, by_stage
from baton_gateway.planning.families.pretrained import Escaper, load_tokenizer
from baton_gateway.planning.families.sequence import Sequence, truncated
from baton_gateway.planning.request import Request, Turn
from baton_gateway.planning.sampling import SamplingDefaults
from baton_gateway.streaming.detokenizer import TextStream
from baton_gateway.streaming.thoughts import Thoughts
from baton_gateway.streaming.vocabulary import Vocabulary


class _Ending(BaseModel):
    eos_token_id: int | list[int] | None = None

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _Config(_Ending):
    vocab_size: int = MAX_INT
    text_config: "_Config | None" = None


class _Defaults(SamplingDefaults, _Ending):
    suppress_tokens: tuple[int, ...] = ()


class Prompter(BasePrompter):
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._tokenizer = load_tokenizer(checkpoint)
        self._escaper = Escaper(self._tokenizer)
        file = "generation_config.json" if checkpoint.find("generation_config.json") else "config.json"
        self._defaults = checkpoint.parse(file, _Defaults)
        self._stop_ids = self._eos_ids(checkpoint.parse("config.json", _Config))
        self._vocabulary = Vocabulary(self._tokenizer.backend_tokenizer, {*self._escaper.special_ids, *self._stop_ids})
        self.tasks = ["text", "chat", "embed"] if self._tokenizer.chat_template else ["text", "embed"]
        self._options = {"enable_thinking": False} if pipeline.stages[0].model else {}  # when it rewrites prompts
        self.bos_eos_ids = self._escaper.bos_eos_ids
        self.special_tokens = self._escaper.special_tokens

    def _eos_ids(self, config: _Config) -> list[int]:
        """The tokens that end a turn. A fine-tune often names its own in only one of its files."""
        inner = config.text_config or config
        configured = config.eos_ids + inner.eos_ids
        if self._defaults.eos_ids:  # the config's may then be just its class's default, which is some word's id
            configured = [id_ for id_ in configured if id_ in self._escaper.special_ids]
        ids = [*self._defaults.eos_ids, *configured, self._tokenizer.eos_token_id]
        return [id_ for id_ in dict.fromkeys(ids) if id_ is not None and 0 <= id_ < inner.vocab_size]

    def encode(self, text: str) -> list[int]:
        return self._escaper.encode(self._escaper.escape(text))

    def encode_special(self, text: str) -> list[int]:
        return self._escaper.encode(text)

    def work(self, request: Request) -> Work:
        is_text = request.field in ("prompt", "messages")
        add_special = is_text if request.add_special_tokens is None else request.add_special_tokens
        chats = add_special and "chat" in self.tasks and not request.template.plain
        turns = truncated(request.turns, request.truncation, self.encode)
        sequence = self._chat(request, turns) if chats else self._plain(request, turns[0], add_special)
        sample = Sample(stop_ids=self._stop_ids + request.stop_token_ids, banned_ids=self._defaults.suppress_tokens)
        ar = ArWork(
            prompt=sequence.prompt(request.cache_salt),
            script=[Instruction(sample=sample)],
            sampling=self._defaults.merged_with(request),
            max_tokens=request.max_tokens or MAX_INT,
            shrink_to_fit=request.max_tokens is None,
        )
        starts_turn = chats and not request.template.continue_final_message
        return Work(
            stages=by_stage(self._pipeline, [ar]),
            prompt_tokens=request.session_tokens + len(sequence),
            text=TextStream(self._vocabulary, after=() if starts_turn else sequence.ids),
            first_part=pb.TEXT_PART_ANSWER,
            thoughts=None if request.template.plain else Thoughts(self._vocabulary, sequence.ids),
        )

    def _plain(self, request: Request, turn: Turn, add_special: bool) -> Sequence:
        if request.system and "chat" in self.tasks:
            raise invalid("system", f"needs the chat template, which {request.field} gets with add_special_tokens")
        if request.system:
            raise invalid("system", "this model has no chat template, so put that text in the prompt")
        before, after = self.bos_eos_ids if add_special and not request.resume else ([], [])
        sequence = Sequence()
        sequence.add(before)
        sequence.add_content(self.encode(turn.content) if isinstance(turn.content, str) else turn.content)
        sequence.add(after)
        return sequence

    def _chat(self, request: Request, turns: list[Turn]) -> Sequence:
        """Applies the chat template.

        A random placeholder stands in for what is not text: the resumed session's answer, and one turn's ids or
        embeddings.
        """
        held, given = secrets.token_hex(16), secrets.token_hex(16)
        pairs = [("system", self._escaper.escape(request.system))] if request.system is not None else []
        if request.resume:
            pairs += [("user", "a"), ("assistant", held)]
        pairs += [(t.role, self._escaper.escape(t.content) if isinstance(t.content, str) else given) for t in turns]
        messages = [{"role": role, "content": content} for role, content in pairs]
        continues = request.template.continue_final_message
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **self._options,
            )
        except Exception as error:  # a template may raise anything
            field = "system" if request.field == "prompt" and request.system is not None else request.field
            raise invalid(field, f"the model's chat template refuses this: {summary(error)[:200]}") from error
        if request.resume and held not in text:
            raise invalid("resume", "the model's chat template leaves earlier answers out")
        first, *others = text.rpartition(held)[2].split(given)
        sequence = Sequence()
        sequence.add(self._escaper.encode(first))
        for piece in others:
            sequence.add_content(next(turn.content for turn in turns if not isinstance(turn.content, str)))
            sequence.add(self._escaper.encode(piece))
        return sequence
