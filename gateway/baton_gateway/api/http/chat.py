"""/v1/chat/completions. A model that draws answers with image parts.

They are the message's `content`, as vLLM-Omni's clients expect, or with the setting `chat_images` its `images`.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, model_validator

from baton.client.events import Result, TextDelta, TokenLogprob
from baton.config.choices import ChatImages
from baton.errors import invalid
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies, choices
from baton_gateway.api.http.bodies import Body, Fields, ListOf, image_bytes, listed
from baton_gateway.api.http.choices import Choices, as_written, finite
from baton_gateway.api.http.exchange import Current
from baton_gateway.api.http.images import encoded
from baton_gateway.api.http.options import PARAMS, Drawing

router = APIRouter()

_PARAMS = PARAMS | {"prompt": "messages", "images": "messages", "logprobs": "top_logprobs"}
_MAX_PARTS = 20_000


class _ImageUrl(Fields):
    HINTS: ClassVar = {"detail": ["auto"]}

    url: Annotated[bytes, BeforeValidator(image_bytes)]


class _Part(Fields):
    HINTS: ClassVar = {"cache_control": [], "prompt_cache_breakpoint": []}

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageUrl | None = None

    @model_validator(mode="after")
    def _as_its_type_says(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"must have {self.type}, and nothing else beside its type")
        return self


class _AnswerImage(Fields):
    """An entry of an earlier answer's `images`."""

    type: Literal["image_url"] = "image_url"
    image_url: _ImageUrl
    index: int | None = None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Fields):
    NEUTRAL: ClassVar = {"tool_calls": [[]], "annotations": [[]], "tool_call_id": []}
    HINTS: ClassVar = {"name": [], "cache_control": [], "provider_specific_fields": [{}], "thinking_blocks": [[]]}

    role: str
    content: Annotated[ListOf[_Part], BeforeValidator(_as_parts, str | list[_Part] | None)] = Field(
        default_factory=list
    )
    images: ListOf[_AnswerImage] = Field(default_factory=list)
    reasoning_content: str | None = None  # clients send it back with an earlier answer; it is ignored

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("content", "is missing")
        return self

    def image_urls(self) -> dict[str, bytes]:
        """The images, by their places in this message."""
        parts = {f"content[{i}]": part.image_url.url for i, part in enumerate(self.content) if part.image_url}
        return parts | {f"images[{i}]": image.image_url.url for i, image in enumerate(self.images)}

    def turn(self) -> dict[str, Any]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content if part.text),
            "images": list(self.image_urls().values()),
        }


class _Chat(Choices, Drawing):
    NEUTRAL: ClassVar = Choices.NEUTRAL | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "functions": [[]],
        "function_call": ["none", "auto"],
    }
    HINTS: ClassVar = {
        "metadata": [{}],
        "store": [False],
        "service_tier": ["auto", "default"],
        "parallel_tool_calls": [],
        "prediction": [],
        "prompt_cache_key": [],
        "prompt_cache_options": [],
        "prompt_cache_retention": [],
        "reasoning_effort": [],
        "verbosity": [],
    }

    messages: ListOf[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: ListOf[Literal["text", "image"]] = Field(default_factory=list)
    width: int | None = None
    height: int | None = None
    num_outputs_per_prompt: int | None = None
    strength: float | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients must turn it off to continue a message

    @model_validator(mode="before")
    @classmethod
    def _unpacked(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Flattens `extra_body`, under which vLLM-Omni's curl examples nest their fields, and limits the parts."""
        if isinstance(given.get("extra_body"), dict):
            given = given.pop("extra_body") | given
        turns = [turn for turn in listed(given.get("messages")) if isinstance(turn, dict)]
        contents = (turn.get(key) for turn in turns for key in ("content", "images"))
        if sum(len(content) for content in contents if isinstance(content, list)) > _MAX_PARTS:
            raise ValueError("messages", f"have more than the limit of {_MAX_PARTS} parts")
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.messages:
            raise ValueError("messages", "is empty")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs", "would do nothing without logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt", "must be false with continue_final_message, and else true")
        if (self.width is None) != (self.height is None) or (self.width is not None and self.size):
            raise ValueError("width", "must go with height, and in place of size")
        if self.max_completion_tokens is not None and self.max_tokens not in (None, self.max_completion_tokens):
            raise ValueError("max_tokens", "differs from max_completion_tokens")
        if self.messages[0].turn()["role"] == "system" and (self.use_system_prompt or self.system_prompt):
            raise ValueError(
                "messages", "start with a system message, so use_system_prompt and system_prompt cannot apply"
            )
        return self

    def params(self) -> dict[str, str]:
        """Maps the fields of `GenerateRequest` to the names that this caller used, for error messages."""
        named = {"n": "num_outputs_per_prompt", "max_tokens": "max_completion_tokens", "size": "width"}
        named = {ours: theirs for ours, theirs in named.items() if theirs in self.model_fields_set}
        if self.messages[0].turn()["role"] == "system":
            named["system"] = "messages[0]"
        for i, message in enumerate(self.messages):
            for number, place in enumerate(message.image_urls()):
                for ours in (f"images[{number}]", f"messages[{i}].images[{number}]"):
                    named[ours] = f"messages[{i}].{place}"
        return _PARAMS | named

    def requests(self, draws: bool, chats: bool) -> list[pb.GenerateRequest]:
        if self.modalities and ("image" in self.modalities) != draws:
            raise invalid("modalities", f"this model answers with {'an image' if draws else 'text'}")
        if draws and self.continue_final_message:
            raise invalid("continue_final_message", "applies to text, and this model draws")
        own: dict[str, Any] = {
            "n": self.num_outputs_per_prompt,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        if self.width is not None:
            own["size"] = f"{self.width}x{self.height}"
        turns = [message.turn() for message in self.messages]
        is_one_turn = [turn["role"] for turn in turns] == ["user"]
        has_pictures = turns[0]["images"] or self.control
        if draws and is_one_turn and (turns[0]["content"] or (has_pictures and not chats)):  # few such models chat
            return self.checked([self.message(turns[0]["content"], images=turns[0]["images"], **own)])
        return self.checked([self.message("", messages=turns, **own)])


class _ChatFormatter:
    prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, logprobs: bool, draws: bool, image_field: ChatImages) -> None:
        self._image_field = image_field
        self._content_parts = ["answer", "caption"] if image_field == "images" else ["answer"]
        # OpenAI's clients cannot add a list of pictures to a text, even an empty one.
        self.opening: dict[str, Any] = {
            "delta": {"role": "assistant", "content": None if draws and image_field == "content" else ""},
            "logprobs": None,
        }
        self._logprobs = logprobs
        self._last_part: dict[int, str] = {}

    def whole(self, deltas: list[TextDelta], result: Result) -> dict[str, Any]:
        texts = {"content": "", "reasoning_content": ""}
        self._last_part.clear()
        for delta in deltas:
            for key, text in self._text(0, delta).items():
                texts[key] += text
        message = {
            "role": "assistant",
            "content": texts["content"],
            "reasoning_content": texts["reasoning_content"] or None,
        }
        return {"message": message | self._pictures(result), "logprobs": self._report(result.logprobs)}

    def pieces(self, index: int, event: TextDelta | Result) -> Iterator[dict[str, Any]]:
        if isinstance(event, Result):
            yield {"delta": self._pictures(event), "logprobs": None}
        elif event.text or event.logprobs:
            yield {"delta": self._text(index, event), "logprobs": self._report(event.logprobs)}

    def _text(self, index: int, delta: TextDelta) -> dict[str, str]:
        """Puts a delta under its key. In the reasoning, a blank line separates the thought from the caption."""
        if not delta.text:
            return {}
        if delta.part in self._content_parts:
            return {"content": delta.text}
        gap = "" if self._last_part.setdefault(index, delta.part) == delta.part else "\n\n"
        self._last_part[index] = delta.part
        return {"reasoning_content": gap + delta.text}

    def _pictures(self, result: Result) -> dict[str, Any]:
        urls = (f"data:{image.mime_type};base64,{encoded(image)}" for image in result.images)
        parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        if self._image_field == "images":
            parts = [part | {"index": index} for index, part in enumerate(parts)]  # LiteLLM's type requires it
        return {self._image_field: parts} if parts else {}

    def _report(self, entries: list[TokenLogprob]) -> dict[str, Any] | None:
        content = [_token(entry) | {"top_logprobs": list(map(_token, entry.top))} for entry in as_written(entries)]
        return {"content": content} if self._logprobs else None


def _token(entry: TokenLogprob) -> dict[str, Any]:
    data = entry.utf8 or list(entry.text.encode())  # among the alternatives, a tag is spelled out
    return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": data}


BODIES: dict[str, type[Body]] = {"/v1/chat/completions": _Chat}


@router.post("/v1/chat/completions")
async def chat(exchange: Current) -> Response:
    body = await bodies.read(exchange, _Chat)
    exchange.params = body.params()
    model = exchange.find(body.model)
    draws = model.pipeline.draws
    messages = await asyncio.to_thread(body.requests, draws, "chat" in model.prompter.tasks)
    template = replace(body.template, continue_final_message=body.continue_final_message)
    formatter = _ChatFormatter(body.logprobs, draws, exchange.request.app.state.chat_images)
    return await choices.answer(exchange, body, messages, template, formatter)
