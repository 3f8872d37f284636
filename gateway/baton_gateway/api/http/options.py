"""The fields that several routes share, under OpenAI's and vLLM-Omni's names, and the options that they become."""

import json
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, model_validator

from baton.client.requests import Options, build_request
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http.bodies import Body, Fields, ListOf, listed
from baton_gateway.planning.families.hunyuan_system import SystemName
from baton_gateway.planning.request import TemplateOptions

# The caller's names for the options that have others here.
PARAMS = {"steps": "num_inference_steps", "guidance": "guidance_scale", "mode": "bot_task", "system": "system_prompt"}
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
    """A form has only text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("is not JSON") from None


class Common(Body):
    model: str = ""
    cache_salt: str | None = None
    adapters: Annotated[ListOf[Annotated[_Adapter, BeforeValidator(_named)]], BeforeValidator(_adapters)] | None = None
    truncate_prompt_tokens: int | None = None

    def options(self) -> dict[str, Any]:
        return self.model_dump(include=Common.model_fields.keys() - Body.model_fields.keys())


class Writing(Common):
    seed: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Annotated[ListOf[int], BeforeValidator(listed)] | None = None
    stream: bool = False

    def options(self) -> dict[str, Any]:
        own = self.model_dump(include=Writing.model_fields.keys() - Common.model_fields.keys() - {"stream"})
        return super().options() | own | ({"top_k": 0} if self.top_k == -1 else {})  # vLLM's way to keep all

    def message(self, prompt: str, **options: Any) -> pb.GenerateRequest:
        return build_request(prompt, cast(Options, self.options() | options))


class Drawing(Writing):
    size: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    negative_prompt: str | None = None
    bot_task: Literal["auto", "image", "vanilla", "recaption", "think", "think_recaption"] = "auto"
    use_system_prompt: Literal["None", "custom", SystemName] | None = None
    system_prompt: str | None = None
    cache_backend: str | None = None
    cache_config: Annotated[dict[str, Any], BeforeValidator(_from_json)] | None = None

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
        return TemplateOptions(system_name=name, lenient=True)

    def options(self) -> dict[str, Any]:
        system = "" if self.use_system_prompt == "None" else None if self.template.system_name else self.system_prompt
        same = ("size", "true_cfg_scale", "negative_prompt", "cache_backend", "cache_config")
        return (
            super().options()
            | {name: getattr(self, name) for name in same}
            | {"steps": self.num_inference_steps, "guidance": self.guidance_scale}
            | {"mode": _MODES.get(self.bot_task), "system": system}
        )
