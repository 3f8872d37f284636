"""What a follow-up needs to find its session. The client carries it, so any gateway can serve the follow-up."""

import re
from dataclasses import dataclass

from baton.errors import invalid

_FORM = re.compile(r"([0-9a-f]{8})\.([0-9]{1,9})\.([0-9a-f]{32})")


@dataclass(frozen=True)
class ResumeToken:
    holder: str  # the worker's instance, which every gateway knows it by
    length: int  # the tokens that the client has seen; after a stop string, the worker may have more
    name: str

    @classmethod
    def parse(cls, text: str) -> "ResumeToken":
        if not (match := _FORM.fullmatch(text)):
            raise invalid("resume", "is not a resume_token")
        return cls(match[1], int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.holder}.{self.length}.{self.name}"
