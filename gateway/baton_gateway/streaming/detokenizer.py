"""Token ids to text, as they come. The text equals the tokenizer's own decoding of the whole.

Tokens leave in runs, once no later token can change their text. Most runs are one token. With a byte-level
tokenizer, a run lasts to the end of a character. With byte fallback it lasts as long as byte tokens follow each other,
because one bad byte makes the tokenizer turn all of them into U+FFFD.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from baton_gateway.streaming.vocabulary import Vocabulary

_MAX_UNFINISHED = 3  # the bytes of a character that lacks its last
_CONTINUATION_BYTES = range(0x80, 0xC0)
_REPLACEMENT_BYTES = len("\N{REPLACEMENT CHARACTER}".encode())


@dataclass
class Piece:
    """One token's share of the text."""

    token: int
    utf8: bytes = b""
    skipped: bool = False


@dataclass
class Run:
    text: str
    pieces: list[Piece]

    def cut(self, length: int) -> None:
        """Keeps only the first `length` characters, and their bytes."""
        self.text = self.text[:length]
        self.share([len(piece.utf8) for piece in self.pieces if not piece.skipped])

    def share(self, sizes: list[int]) -> None:
        """Deals the text's bytes out to the tokens that are not skipped. The last takes all that is left."""
        data, start = self.text.encode(), 0
        pieces = [piece for piece in self.pieces if not piece.skipped]
        for piece, size in zip(pieces, sizes, strict=True):
            piece.utf8 = data[start:] if piece is pieces[-1] else data[start : start + size]
            start += size


class TextStream:
    def __init__(self, vocabulary: Vocabulary, after: Sequence[int] = ()) -> None:
        """`after` are the tokens that the text continues. They may end inside a character."""
        self.vocabulary = vocabulary
        self._held: list[Piece] = []
        self._held_bytes = bytearray()
        self._completes_prompt = False  # whether the held run starts with the prompt's last bytes
        latest = list(islice((token for token in reversed(after) if token not in vocabulary.tags), _MAX_UNFINISHED))
        self._prompt_bytes = _unfinished(b"".join(vocabulary.loose_bytes(token) or b" " for token in reversed(latest)))
        self._before: list[int] = []  # what the next run is decoded after
        if latest:
            self._before = latest[:1] if vocabulary.is_whole(latest[0]) else vocabulary.filler

    def token_text(self, token: int) -> str:
        return self.vocabulary.decode([token])

    @property
    def pending(self) -> str:
        """The held text, if it is whole characters so far."""
        try:
            return self._held_bytes.decode()
        except UnicodeDecodeError:
            return ""

    def add(self, token: int) -> list[Run]:
        """Returns the runs that this token settles."""
        vocabulary = self.vocabulary
        if not vocabulary.has_text(token):
            return self.skip(token)
        prompt_bytes, self._prompt_bytes = self._prompt_bytes, b""
        data = vocabulary.loose_bytes(token)
        if not data:
            return [*self.flush(), self._whole(token)]
        continues = data[0] in _CONTINUATION_BYTES
        runs = [] if continues or vocabulary.has_byte_fallback else self.flush()
        if continues and prompt_bytes:
            data = prompt_bytes + data
            self._completes_prompt = True
        self._held.append(Piece(token, data))
        self._held_bytes += data
        if not (vocabulary.has_byte_fallback or _unfinished(self._held_bytes)):
            runs += self.flush()
        return runs

    def skip(self, token: int) -> list[Run]:
        """Adds a token as if it had no text. A character may go on after it."""
        piece = Piece(token, skipped=True)
        if not self._held:
            return [Run("", [piece])]
        self._held.append(piece)
        return []

    def flush(self) -> list[Run]:
        """Returns the held run, with U+FFFD for bytes that make no character."""
        if not self._held:
            return []
        run = Run(self._held_bytes.decode(errors="replace"), self._held)
        if not self._completes_prompt:  # the tokenizer cannot decode only the end of the prompt's last token
            tokens = [piece.token for piece in run.pieces if not piece.skipped]
            text = self.vocabulary.decode(tokens, self._before)
            if text != run.text:  # it has put U+FFFD for each byte, or dropped the first space
                run.text = text
                run.share([1 if self.pending else _REPLACEMENT_BYTES] * len(tokens))
        self._held, self._held_bytes = [], bytearray()
        self._completes_prompt = False
        self._before = self.vocabulary.filler
        return [run]

    def restart(self) -> None:
        """Decodes what follows as a new text. Flush first."""
        self._before = []

    def _whole(self, token: int) -> Run:
        text = self.vocabulary.decode([token], self._before)
        self._before = [token]
        return Run(text, [Piece(token, text.encode())])


def _unfinished(data: bytes | bytearray) -> bytes:
    """The bytes at the end that start a character and do not finish it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-_MAX_UNFINISHED:])
    return decoder.getstate()[0]
