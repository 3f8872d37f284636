"""Loads transformers' own tokenizers, and keeps users' text from being read as special tokens."""

import json
import logging
import re
import secrets
from typing import Any

import transformers
from tokenizers import Tokenizer as Backend

from baton.config.checkpoint import Checkpoint
from baton.errors import summary, unusable


def load_tokenizer(checkpoint: Checkpoint, folder: str = "") -> Any:
    transformers.logging.set_verbosity(logging.CRITICAL)  # its lines are not JSON
    kind = transformers.AutoTokenizer
    files, subfolder = checkpoint.locate(folder) if folder else (checkpoint, "")
    if folder and "Tokenizer" in (name := checkpoint.components[folder][1]):  # and not a processor that has one
        kind = getattr(transformers, name, kind)  # as diffusers does, since the folder has no config.json to go by
    try:
        tokenizer: Any = kind.from_pretrained(**files.source, subfolder=subfolder)
    except Exception as error:  # the library raises many kinds
        raise unusable(f"the tokenizer of model {checkpoint.name!r} cannot be loaded: {summary(error)}") from error
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_ids):
            raise unusable(f"model {checkpoint.name!r} has no tokenizer files")  # transformers made up an empty one
        backend.no_truncation()
        backend.no_padding()
    return tokenizer


class Escaper:
    """Keeps users' text from spelling a special token, in a template that is tokenized as a whole.

    A secret mark goes inside each special token that the text spells. A tokenizer looks for special tokens before it
    normalizes, and this one's normalizer takes the marks out again.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise unusable(
                f"Baton needs a tokenizer of the tokenizers library here, and got {type(tokenizer).__name__}"
            )
        self._backend = backend = tokenizer.backend_tokenizer
        sample = backend.encode("a")
        first = sample.special_tokens_mask.index(0)
        stop = len(sample) - sample.special_tokens_mask[::-1].index(0)
        self.bos_eos_ids: tuple[list[int], list[int]] = (
            sample.ids[:first],
            sample.ids[stop:],
        )  # the tokens around any text
        self._mark = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        definition = json.loads(backend.to_str())
        specials = [token for token in definition["added_tokens"] if token["special"]]
        self.special_ids = frozenset(token["id"] for token in specials)
        self.special_tokens: list[str] = [token["content"] for token in specials]
        spellings = "|".join(map(re.escape, self.special_tokens))
        self._starts = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)  # a lookahead, since two may overlap
        for token in specials:
            token["normalized"] = False
        if definition["model"]["type"] == "Unigram":  # they are also pieces, which it would find by itself
            for id_ in self.special_ids & set(range(len(definition["model"]["vocab"]))):
                definition["model"]["vocab"][id_][0] = f"{self._mark}{id_}"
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
