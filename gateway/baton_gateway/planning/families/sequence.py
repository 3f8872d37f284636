"""What all the families' prompts are made of: turns of text, ids or embeddings, and the sequence that they become."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from baton.config.limits import NO_ID
from baton.rpc.tensors import RawTensor, to_message
from baton.v1.stage_pb2 import Prompt, PromptFeature
from baton_gateway.planning.input_images import Picture
from baton_gateway.planning.request import Tokens, Truncation, Turn


def truncated(turns: list[Turn], truncation: Truncation | None, encode: Callable[[str], list[int]]) -> list[Turn]:
    """Truncates a conversation. The turn that is cut becomes ids, and the turns beyond it keep only their images."""
    if truncation is None:
        return turns
    left, kept = truncation.tokens, []
    for turn in reversed(turns) if truncation.from_left else turns:
        if not left:
            if turn.images:
                kept.append(replace(turn, content=""))
            continue
        tokens = encode(turn.content) if isinstance(turn.content, str) else turn.content
        kept.append(turn if len(tokens) <= left else replace(turn, content=truncation.cut(tokens, left)))
        left = max(0, left - len(tokens))
    return kept[::-1] if truncation.from_left else kept


class Sequence:
    """A row of tokens and, beside it, the row with the user's own content blanked out."""

    def __init__(self, blank_id: int = 0) -> None:
        self.ids: list[int] = []
        self.blanked: list[int] = []
        self._features: list[PromptFeature] = []
        self._blank_id = blank_id

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, ids: list[int]) -> None:
        self.ids += ids
        self.blanked += ids

    def add_content(self, tokens: Tokens) -> None:
        if not isinstance(tokens, list):
            raw = RawTensor.of(tokens)
            identity = hashlib.sha256(b"embeddings " + hashlib.sha256(raw.data.data).digest()).digest()
            self._features.append(
                PromptFeature(identity=identity, start=len(self), length=len(tokens), embeddings=to_message(raw))
            )
        self.ids += tokens if isinstance(tokens, list) else [NO_ID] * len(tokens)
        self.blanked += [self._blank_id] * len(tokens)

    def add_image(self, picture: Picture, ids: list[int]) -> None:
        views = map(to_message, picture.views)
        self._features.append(PromptFeature(identity=picture.identity, start=len(self), length=len(ids), views=views))
        self.add(ids)

    def prompt(self, salt: str, unconditional: "Sequence | None" = None) -> Prompt:
        """Builds the `Prompt`.

        `unconditional` must have the same images; this sequence itself means its blanked row.
        """
        prompt = Prompt(ids=self.ids, cache_salt=salt, features=self._features)
        if unconditional:
            prompt.unconditional_ids.extend(self.blanked if unconditional is self else unconditional.ids)
            for own, other in zip(_images(prompt.features), _images(unconditional._features), strict=True):
                own.unconditional_start = other.start
        return prompt


def _images(features: Iterable[PromptFeature]) -> list[PromptFeature]:
    return [feature for feature in features if feature.views]
