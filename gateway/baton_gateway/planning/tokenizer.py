"""Text to token ids and back."""

import json
from collections.abc import Container

from tokenizers import Tokenizer as Backend
from tokenizers.decoders import DecodeStream

from baton.config.checkpoint import Checkpoint
from baton.errors import unusable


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

    def special(self, text: str) -> int:
        if text not in self.specials:
            raise unusable(f"{self._path} has no special token {text}")
        return self.specials[text]

    def encode(self, text: str, *, trusted: bool = False) -> list[int]:
        """Only trusted text, the model's own, can spell a special token."""
        backend = self._tagged if trusted else self._plain
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # the batch call frees the GIL

    def text_stream(self) -> "TextStream":
        return TextStream(self._tagged, self.special_ids)


class TextStream:
    """Decodes tokens as they come, holding back those that end inside a character. Tags have no text."""

    def __init__(self, backend: Backend, tags: Container[int], after: list[int] | None = None) -> None:
        """`after` are the tokens that the text continues. Some decoders drop the space at a text's start."""
        self._backend = backend
        self._tags = tags
        self._stream = DecodeStream(after)
        self._held: list[int] = []

    def spell(self, token: int) -> str:
        return self._backend.decode([token], skip_special_tokens=False)

    def add(self, token: int) -> str:
        if token in self._tags:
            return self.flush() if self._held else ""
        text = self._stream.step(self._backend, token)
        if text is None:
            self._held.append(token)
            return ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """What is held back when the text ends, with U+FFFD for bytes that make no character."""
        text = self._backend.decode(self._held)
        self._stream, self._held = DecodeStream(), []
        return text
