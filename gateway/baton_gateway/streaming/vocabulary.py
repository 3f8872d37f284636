"""What a tokenizer's ids stand for: text, loose bytes, or tags."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

from tokenizers import Tokenizer as Backend

from baton.config.limits import NO_ID

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    def __init__(self, backend: Backend, tags: Iterable[int]) -> None:
        """`tags` are the tokens that add nothing to a text."""
        self._backend = backend
        self.tags = frozenset(tags)
        decoder = backend.decoder
        self.has_byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        self._is_byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        # Stands in for earlier text, since some decoders drop the space at a text's start.
        self.filler = next(([token] for token in range(backend.get_vocab_size()) if self.is_whole(token)), [])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It is large and never changes, so copies of a request's work share it."""
        return self

    def has_text(self, token: int) -> bool:
        """False for a tag, and for the ids that pad a model's vocabulary beyond its tokenizer's."""
        return bool(self._spelling(token))

    def is_whole(self, token: int) -> bool:
        return self.has_text(token) and not self.loose_bytes(token)

    def has_tag(self, spelling: str) -> bool:
        return self._backend.token_to_id(spelling) in self.tags

    def loose_bytes(self, token: int) -> bytes:
        """The bytes of a token whose text depends on its neighbours. Empty for any other token."""
        spelling = self._spelling(token)
        if self.has_byte_fallback and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if self._is_byte_level and set(spelling) <= _BYTE_OF.keys():
            data = bytes(_BYTE_OF[character] for character in spelling)
            if data.decode(errors="ignore").encode() != data:
                return data
        return b""

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `tokens` add to that of `after`, with tags spelled out."""
        known = self._backend.decode(after, skip_special_tokens=False) if after else ""
        return self._backend.decode([*after, *tokens], skip_special_tokens=False)[len(known) :]

    def _spelling(self, token: int) -> str:
        if token == NO_ID or token in self.tags:
            return ""
        return self._backend.id_to_token(token) or ""
