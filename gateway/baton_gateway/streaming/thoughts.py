"""Tells a language model's thought from its answer, by the special tokens around it.

gpt-oss:  <|channel|>analysis<|message|> thought <|end|><|start|>assistant<|channel|>final<|message|> answer
Gemma 4:  <|channel>thought\\n thought <channel|> answer
others:   <think> thought </think> answer, or the same with [THINK]
"""

from collections.abc import Sequence

from baton_gateway.streaming.vocabulary import Vocabulary

_THOUGHT_CHANNELS = ("analysis", "commentary")
_OPENING_TAGS = ("<think>", "[THINK]", "<|channel>", "<|channel|>")
_HEADER_TAGS = ("<|constrain|>", "<|message|>")


class Thoughts:
    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self.thinking = False
        self._vocabulary = vocabulary
        self._has_messages = vocabulary.has_tag("<|message|>")
        self._header: str | None = None  # the role or the channel's name so far, while the model writes one
        self._header_is_line = False
        for token in self._open_end(prompt):
            self.read(token)

    def read(self, token: int) -> bool:
        """Returns whether the token is markup, which belongs to neither text."""
        if token in self._vocabulary.tags:
            self._read_tag(self._vocabulary.decode([token]))
            return True
        if self._header is None:
            return False
        if self._vocabulary.has_text(token):
            text = self._vocabulary.decode([token])
            self._header = None if self._header_is_line and "\n" in text else self._header + text
        return True

    def _read_tag(self, tag: str) -> None:
        match tag:
            case "<think>" | "[THINK]":
                self.thinking = True
            case "</think>" | "[/THINK]" | "<channel|>":
                self.thinking = False
                self._header = None
            case "<|channel>":
                self.thinking = True
                self._header = ""
                self._header_is_line = True
            case "<|start|>" | "<|channel|>" if self._has_messages:
                self._header = ""
            case "<|message|>" if self._header is not None:
                self.thinking = self._header.strip().startswith(_THOUGHT_CHANNELS)
                self._header = None

    def _open_end(self, prompt: Sequence[int]) -> Sequence[int]:
        """The prompt's end, from the tag on with which its template has opened a thought or a channel."""
        for index in reversed(range(len(prompt))):
            if prompt[index] in self._vocabulary.tags:
                tag = self._vocabulary.decode([prompt[index]])
                if tag not in _HEADER_TAGS:
                    return prompt[index:] if tag in _OPENING_TAGS else []
        return []
