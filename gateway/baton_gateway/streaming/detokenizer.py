"""Token ids to text, as they come."""

from collections.abc import Container

from tokenizers import Tokenizer as Backend
from tokenizers.decoders import DecodeStream


class TextStream:
    """Decodes tokens as they come, holding back those that end inside a character. Tags have no text."""

    def __init__(self, backend: Backend, tags: Container[int], after: list[int] | None = None) -> None:
        """`after` are the tokens that the text continues. Some decoders drop the space at a text's start."""
        self._backend = backend
        self._tags = tags
        self._stream = DecodeStream(after)
        self._held: list[int] = []

    def token_text(self, token: int) -> str:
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
        """Returns the text that was held back, with U+FFFD for bytes that make no character."""
        text = self._backend.decode(self._held)
        self._stream, self._held = DecodeStream(), []
        return text
