"""/v1/completions: the model continues the prompt, with no chat template."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import BeforeValidator

from baton.client.events import Result, TextDelta, TokenLogprob
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies, choices
from baton_gateway.api.http.bodies import Body, TextsOrIds, texts_or_ids
from baton_gateway.api.http.choices import MAX_CHOICES, Choices, as_written, finite
from baton_gateway.api.http.exchange import Current
from baton_gateway.planning.request import TemplateOptions

router = APIRouter()


class _Completion(Choices):
    NEUTRAL: ClassVar = Choices.NEUTRAL | {"best_of": [1], "echo": [False], "suffix": [""]}

    prompt: Annotated[list[Any], BeforeValidator(texts_or_ids, TextsOrIds)]
    max_tokens: int | None = 16  # OpenAI's default
    logprobs: int | None = None
    parse_special_tokens: bool | None = None

    def requests(self) -> list[pb.GenerateRequest]:
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            raise invalid("prompt", f"makes {count} choices; the limit is {MAX_CHOICES}")
        return self.checked(list(map(self._request, self.prompt)))

    def _request(self, prompt: str | list[int]) -> pb.GenerateRequest:
        if isinstance(prompt, str):
            return self.message(prompt, logprobs=self.logprobs, parse_special_tokens=self.parse_special_tokens)
        return self.message("", prompt_token_ids=prompt, add_special_tokens=False, logprobs=self.logprobs)


class _CompletionFormatter:
    prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, logprobs: bool) -> None:
        self.opening: dict[str, Any] = {}
        self._logprobs = logprobs
        self._offsets = Counter[int]()

    def whole(self, deltas: list[TextDelta], result: Result) -> dict[str, Any]:
        return {"text": "".join(delta.text for delta in deltas), "logprobs": self._report(result.logprobs, 0)}

    def pieces(self, index: int, event: TextDelta | Result) -> Iterator[dict[str, Any]]:
        if isinstance(event, Result):
            yield {"text": "", "logprobs": None}
        elif event.text or event.logprobs:
            yield {"text": event.text, "logprobs": self._report(event.logprobs, self._offsets[index])}
            self._offsets[index] += len(event.text)

    def _report(self, entries: list[TokenLogprob], offset: int) -> dict[str, Any] | None:
        if not self._logprobs:
            return None
        entries = as_written(entries)
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": list(accumulate((len(entry.text) for entry in entries), initial=offset))[:-1],
        }


def _alternatives(entry: TokenLogprob) -> dict[str, float]:
    """The likeliest tokens, and the sampled one. Part of a character is named by its bytes, as OpenAI names it."""
    by_name: dict[str, float] = {}
    for other in entry.top:
        name = other.text
        if other.token_id != entry.token_id and other.utf8 and other.utf8 != list(name.encode()):
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in other.utf8)
        by_name.setdefault(name, finite(other.logprob))
    return by_name | {entry.text: finite(entry.logprob)}


BODIES: dict[str, type[Body]] = {"/v1/completions": _Completion}


@router.post("/v1/completions")
async def completions(exchange: Current) -> Response:
    body = await bodies.read(exchange, _Completion)
    exchange.params = {"prompt_token_ids": "prompt"}
    exchange.find(body.model).check_task("text", "model")
    messages = await asyncio.to_thread(body.requests)
    return await choices.answer(
        exchange, body, messages, TemplateOptions(plain=True), _CompletionFormatter(body.logprobs is not None)
    )
