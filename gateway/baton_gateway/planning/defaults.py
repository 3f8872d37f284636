"""Fills the options that a request leaves unset with the model's defaults."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from baton.config.defaults import as_message
from baton.config.limits import parse_format
from baton.config.request_checks import has_pictures
from baton.config.settings import STEP_CACHE_KEYS
from baton.errors import BatonError
from baton.v1.gateway_pb2 import GenerateRequest
from baton_gateway.planning.request import TemplateOptions

Planned = TypeVar("Planned")
_OPTION = "options."  # starts the name of one key of `options`, here and in an error's field


class Defaults:
    def __init__(self, values: dict[str, Any]) -> None:
        """Skips the step cache's defaults: `StepCaches` merges a request's settings with the server's."""
        own = {name: value for name, value in values.items() if name not in (*STEP_CACHE_KEYS, "options")}
        messages = {name: as_message({name: value}) for name, value in own.items()}
        for key, value in (values.get("options") or {}).items():  # each is a default by itself
            if value is not None:
                messages[f"{_OPTION}{key}"] = as_message({"options": {key: value}})
        self._messages = {name: message for name, message in messages.items() if message.ListFields()}

    def __bool__(self) -> bool:
        return bool(self._messages)

    def fill(
        self, message: GenerateRequest, template: TemplateOptions, tasks: Sequence[str]
    ) -> tuple[GenerateRequest, list[str]]:
        """Returns a copy that has the defaults, and their names. `tasks` are the model's."""
        given = {field.name for field, _ in message.ListFields()} | _settled(message, template, tasks)
        given |= {f"{_OPTION}{key}" for key in message.options.fields}
        names = [name for name in self._messages if name not in given]
        filled = copy.copy(message)
        for name in names:
            filled.MergeFrom(self._messages[name])
        if "quality" in names and parse_format(filled.format) == "png":
            filled.ClearField("quality")
        return filled, names

    def plan(
        self,
        message: GenerateRequest,
        template: TemplateOptions,
        tasks: Sequence[str],
        plan: Callable[[GenerateRequest], Planned],
    ) -> tuple[Planned, list[str]]:
        """Calls `plan` on the request with its defaults, and returns notices too.

        A default that conflicts with the request's own options gives way, since the caller never sent it.
        """
        if not self:
            return plan(message), []
        filled, names = self.fill(message, template, tasks)
        notices = list[str]()
        while True:
            try:
                return plan(filled), notices
            except BatonError as error:
                blamed = [name for name in names if error.field in (name, name.partition(".")[0])]
                if not blamed:
                    raise
                for name in blamed:
                    names.remove(name)
                    _clear(filled, name)
                notices.append(f"The server's default does not fit this request, and is left out. {error}")


def _clear(message: GenerateRequest, name: str) -> None:
    if name.startswith(_OPTION):
        del message.options.fields[name.removeprefix(_OPTION)]
        if not message.options.fields:
            message.ClearField("options")
    else:
        message.ClearField(name)


def _settled(message: GenerateRequest, template: TemplateOptions, tasks: Sequence[str]) -> set[str]:
    """Returns the options that the request decides by other means than their fields, so no default applies."""
    settled = set()
    if "sigmas" in message.additional_information or "num_inference_steps" in message.cache_config:
        settled.add("steps")
    if "sigmas" in message.additional_information:
        settled.add("shift")
    if message.solver or message.cache_backend or message.cache_config:
        settled.add("preset")
    if message.preset == "fast":
        settled.add("solver")
    if message.empty_negative_prompt:
        settled.add("negative_prompt")
    if message.negative_prompt:
        settled.add("empty_negative_prompt")
    if "latents" in message.additional_information:
        settled.update(["size", "n"])
    redraws = (
        message.HasField("mask") or message.HasField("strength") or (has_pictures(message) and "edit" not in tasks)
    )
    if redraws or message.control:  # the result lies over the picture, so it takes its size from that
        settled.add("size")
    has_system_turn = bool(message.messages) and message.messages[0].role == "system"
    if has_system_turn or message.resume or template.plain or template.system_name:
        settled.add("system")
    return settled
