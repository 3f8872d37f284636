"""A tokenizer.json, in which users' text cannot spell a special token."""

import json
from collections.abc import Sequence

from tokenizers import Tokenizer as Backend

from baton.config.checkpoint import Checkpoint
from baton.errors import unusable
from baton_gateway.streaming.detokenizer import TextStream
from baton_gateway.streaming.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.file("tokenizer.json")
        definition = checkpoint.json("tokenizer.json")
        try:
            definition |= {"truncation": None, "padding": None}
            self._tagged = Backend.from_str(json.dumps(definition))
            self._plain = Backend.from_str(json.dumps(definition | {"added_tokens": []}))
        except Exception as error:  # the library raises nothing narrower
            raise unusable(f"{self._path} is not a tokenizer: {error}") from error
        self.specials = {token.content: id_ for id_, token in self._tagged.get_added_tokens_decoder().items()}
        self.special_ids = frozenset(self.specials.values())
        self.id_limit = max(self._tagged.get_vocab().values()) + 1
        self._vocabulary = Vocabulary(self._tagged, self.special_ids)

    def special(self, text: str) -> int:
        if text not in self.specials:
            raise unusable(f"{self._path} has no special token {text}")
        return self.specials[text]

    def encode(self, text: str, *, trusted: bool = False) -> list[int]:
        """Tokenizes text. Only trusted text, which is the model's own, can spell a special token."""
        backend = self._tagged if trusted else self._plain
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # the batch call frees the GIL

    def text_stream(self, after: Sequence[int] = ()) -> TextStream:
        return TextStream(self._vocabulary, after)
