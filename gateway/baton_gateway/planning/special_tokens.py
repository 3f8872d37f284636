"""Special tokens that a prompt spells, as when its caller has applied a chat template itself."""

import re
from dataclasses import replace

from baton_gateway.planning.families import BasePrompter
from baton_gateway.planning.request import Request


class SpecialTokens:
    def __init__(self, prompter: BasePrompter) -> None:
        self._prompter = prompter
        self._spellings = re.compile("|".join(map(re.escape, prompter.special_tokens)) or "(?!)")

    def parse(self, request: Request) -> Request:
        """With `parse_special_tokens`, turns the prompt into ids that have them."""
        if not request.options.get("parse_special_tokens"):
            return request
        ids = self._prompter.encode_special(request.options["prompt"])
        start, _ = self._prompter.bos_eos_ids
        if request.add_special_tokens is not False and ids[: len(start)] == start:  # it would come twice
            ids = ids[len(start) :]
        return replace(request, turns=[replace(request.turns[0], content=ids)])

    def notices(self, request: Request) -> tuple[str, ...]:
        """Tells of special tokens that stay text in a prompt that gets no chat template."""
        chats = "chat" in self._prompter.tasks and not request.template.plain
        if (chats and request.add_special_tokens is not False) or "parse_special_tokens" in request.options:
            return ()
        if not (found := self._spellings.search(request.options.get("prompt", ""))):
            return ()
        return (f"The prompt spells {found[0]}, which stays text. Set parse_special_tokens to read it as a token.",)
