"""Counts, limits and escapes the texts for a stock pipeline, whose own code will tokenize them."""

import re

from baton.config.checkpoint import Checkpoint
from baton.errors import invalid
from baton_gateway.planning.families.pretrained import load_tokenizer

_MAX_TOKENS = 8192  # some pipelines cut nothing off, and attention grows with the square
_JOINER = "\N{WORD JOINER}"  # it has no width and no meaning


class Texts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        names = [
            name for name in checkpoint.components if "tokenizer" in name or name in ("processor", "text_processor")
        ]
        tokenizers = [
            load_tokenizer(checkpoint, name) for name in sorted(names, key=lambda own: "tokenizer" not in own)
        ]
        added = (token for tokenizer in tokenizers for token in tokenizer.added_tokens_decoder.values())
        # A single character cannot be split. SDXL pads with "!", and diffusers reads a prompt's in the same way.
        spellings = sorted({token.content for token in added if token.special and len(token.content) > 1})
        self._starts = re.compile(f"(?={'|'.join(map(re.escape, spellings)) or '(?!)'}).", re.DOTALL | re.IGNORECASE)
        self._tokenizer = max(tokenizers, key=lambda tokenizer: tokenizer.model_max_length, default=None)

    @property
    def context_tokens(self) -> int:
        return self._tokenizer.model_max_length if self._tokenizer else 0

    def ids(self, field: str, text: str) -> list[int]:
        """The tokens of the tokenizer that reads the most. They are only counted and hashed."""
        ids = self._tokenizer.encode(text, verbose=False) if self._tokenizer else []
        if len(ids) > _MAX_TOKENS:
            raise invalid(field, f"has {len(ids)} tokens; the limit is {_MAX_TOKENS}")
        return ids

    def escape(self, field: str, text: str) -> str:
        """Puts a joiner inside each special token that the text spells, so that it stays text."""
        escaped = self._starts.sub(lambda first: first[0] + _JOINER, text)
        self.ids(field, escaped)
        return escaped
