"""The fields that several routes share, under OpenAI's and vLLM-Omni's names, and the options that they become."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, create_model, model_validator

from baton.client.requests import build_request
from baton.config.options import EMBED_OPTIONS, OPTIONS, Options, names_in
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http.bodies import Body, Fields, ListOf, image_bytes, listed
from baton_gateway.planning.request import SystemName, TemplateOptions

# The options that HTTP takes as they are, each with its field's name.
_PLAIN = {
    name: name if option.http is True else option.http
    for name, option in OPTIONS.items()
    if option.scalar and option.http
}
# The caller's names for the fields of `GenerateRequest`, for errors.
PARAMS = _PLAIN | {"mode": "bot_task", "system": "system_prompt"}
File = Annotated[bytes, BeforeValidator(image_bytes)]
_MODES = {
    "image": "direct",
    "vanilla": "direct",
    "recaption": "recaption",
    "think": "think",
    "think_recaption": "think",
}


class _Adapter(Fields):
    name: str
    scale: float | None = None
    stage: str | None = None


def _named(adapter: Any) -> Any:
    return {"name": adapter} if isinstance(adapter, str) else adapter


def _adapters(given: Any) -> Any:
    return listed(_from_json(given) if isinstance(given, str) and given.startswith(("[", "{")) else given)


def _from_json(value: Any) -> Any:
    """Parses a string as JSON, since a form's fields can only be text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("is not JSON") from None


def _control(given: Any) -> Any:
    pictures = _from_json(given)
    if not isinstance(pictures, dict):
        raise ValueError("must be an object with a picture for each ControlNet's name; in a form, control[NAME]")
    if (limit := OPTIONS["control"].max_entries) and len(pictures) > limit:  # before they are decoded
        raise ValueError(f"has {len(pictures)} entries; the limit is {limit}")
    return pictures


def _plain_fields(names: Iterable[str]) -> Any:
    """A base class with a field for each of these options that HTTP takes as it is."""
    fields: Any = {_PLAIN[name]: (OPTIONS[name].scalar | None, None) for name in names if name in _PLAIN}
    return create_model("PlainFields", **fields)


_CommonFields = _plain_fields(EMBED_OPTIONS)
_WritingFields = _plain_fields(name for name, option in OPTIONS.items() if option.group != "image")
# The routes that take a picture or a mask add the two that need one.
_DrawingFields = _plain_fields(name for name in names_in("image") if name not in ("strength", "keep_unmasked"))


class Common(Body, _CommonFields):  # type: ignore[misc, valid-type]
    model: str = ""
    adapters: Annotated[ListOf[Annotated[_Adapter, BeforeValidator(_named)]], BeforeValidator(_adapters)] | None = None

    def request_options(self) -> dict[str, Any]:
        fields = type(self).model_fields
        plain = {name: getattr(self, field) for name, field in _PLAIN.items() if field in fields}
        return plain | self.model_dump(include={"model", "adapters"})


class Writing(Common, _WritingFields):  # type: ignore[misc, valid-type]
    stop_token_ids: Annotated[ListOf[int], BeforeValidator(listed)] | None = None
    stream: bool = False

    def request_options(self) -> dict[str, Any]:
        options = super().request_options() | {"stop_token_ids": self.stop_token_ids}
        if self.top_k == -1:  # vLLM's way to keep all
            options["top_k"] = 0
        return options

    def message(self, prompt: str, **options: Any) -> pb.GenerateRequest:
        return build_request(prompt, cast(Options, self.request_options() | options))


class Drawing(Writing, _DrawingFields):  # type: ignore[misc, valid-type]
    bot_task: Literal["auto", "image", "vanilla", "recaption", "think", "think_recaption"] = "auto"
    use_system_prompt: Literal["None", "custom", SystemName] | None = None
    system_prompt: str | None = None
    cache_config: Annotated[dict[str, Any], BeforeValidator(_from_json)] | None = None
    control: Annotated[dict[str, File], BeforeValidator(_control)] | None = None
    options: Annotated[dict[str, Any], BeforeValidator(_from_json)] | None = None

    @model_validator(mode="after")
    def _one_system_prompt(self) -> Self:
        if self.use_system_prompt == "custom" and self.system_prompt is None:
            raise ValueError("system_prompt", "is missing, and use_system_prompt is custom")
        if self.system_prompt and self.use_system_prompt not in (None, "custom"):
            raise ValueError("system_prompt", f"would do nothing, since use_system_prompt is {self.use_system_prompt}")
        return self

    @property
    def template(self) -> TemplateOptions:
        name = None if self.use_system_prompt in ("None", "custom") else self.use_system_prompt
        return TemplateOptions(system_name=name, mask_by_alpha=True, lenient=True)

    def request_options(self) -> dict[str, Any]:
        system = self.system_prompt
        if self.use_system_prompt == "None":
            system = ""
        elif self.template.system_name:
            system = None
        own = {"mode": _MODES.get(self.bot_task), "system": system, "cache_config": self.cache_config}
        return super().request_options() | own | {"control": self.control, "options": self.options or None}
