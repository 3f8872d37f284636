"""A model's filters. They run in one of its workers, which the gateway asks before it lets anything pass."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

import grpc

from baton.config.filters import Checked, Filter
from baton.errors import BatonError, blocked, invalid, unusable
from baton.rpc.server import Caller
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import FilterAnswer, FilterQuery, RunRequest
from baton.v1.tensor_pb2 import Tensor
from baton_gateway.planning.edits import as_tensor, fitted
from baton_gateway.planning.image_files import decode
from baton_gateway.planning.request import Request
from baton_gateway.routing.replicas import Replica

Ask = Callable[[FilterQuery], Awaitable[FilterAnswer]]

_MAX_PIXELS = 1024 * 1024  # of an input picture, as a filter sees it


class _NoLink:
    """The gateway's own call, which has no client."""

    def invocation_metadata(self) -> None: ...

    def time_remaining(self) -> None: ...

    async def write(self, message: Any) -> None: ...


class Filters:
    def __init__(self, filters: Sequence[Filter], fingerprint: str, silence_s: float, draws: bool) -> None:
        self._filters, self._draws = filters, draws
        self._plan = RunRequest(fingerprint=fingerprint, silence_s=silence_s)
        self._reads: list[Sequence[str]] = []  # "text" or "image" or both, for each filter, once a worker has said

    def __bool__(self) -> bool:
        return bool(self._filters)

    def checks(self, what: Checked, kind: str = "") -> bool:
        return bool(self._chosen(what, kind))

    async def ask(self, replica: Replica, query: FilterQuery, caller: Caller | None = None) -> FilterAnswer:
        plan = RunRequest(stage=replica.stage.id, filter_query=query)
        plan.MergeFrom(self._plan)
        async with aclosing(replica.peer.run(plan, caller or Caller("filters", {}, _NoLink()))) as events:
            [event] = [event async for event in events]
        return event.filter_answer

    async def load(self, ask: Ask) -> None:
        """Has a worker load the filters, and refuses one that cannot read what it is to check."""
        if self._reads:
            return
        answers = [await ask(FilterQuery(filter=own.model_dump_json())) for own in self._filters]
        for own, answer in zip(self._filters, answers, strict=True):
            needs = {"prompts": "text", "images": "image"} | ({} if self._draws else {"results": "text"})
            if wrong := [what for what in own.checks if what in needs and needs[what] not in answer.reads]:
                raise unusable(f"filters: {own.model} reads no {needs[wrong[0]]}, so it cannot check {wrong[0]}")
        self._reads = [answer.reads for answer in answers]

    def refuse_unreadable(self, message: pb.GenerateRequest, request: Request) -> None:
        """Refuses the ways in which content could pass the filters unseen."""
        if self.checks("prompts") and request.field not in ("prompt", "messages"):
            raise invalid(request.field, "cannot be read by this model's filters; give text")
        if self.checks("results") and message.outputs:
            raise invalid("outputs", "cannot be read by this model's filters")
        for field, image in request.files.items() if self.checks("images") else ():
            if not image.data:
                problem = f"{field}: this model's filters need the picture itself; send it again"
                raise BatonError(grpc.StatusCode.NOT_FOUND, problem, field)

    async def check_prompts(self, ask: Ask, message: pb.GenerateRequest) -> None:
        """A negative prompt names what is not wanted, so it is not checked."""
        values = (value for name, value in message.options.fields.items() if "negative" not in name)
        options = (entry.string_value for value in values for entry in (value, *value.list_value.values))
        texts = [message.prompt, message.system, *(turn.content for turn in message.messages), *options]
        await self._check(ask, "prompts", "prompt", texts=[text for text in texts if text.strip()])

    async def check_images(self, ask: Ask, pictures: list[Tensor]) -> None:
        await self._check(ask, "images", "images", pictures=pictures)

    async def check_results(self, ask: Ask, text: str, files: list[bytes]) -> None:
        await self._check(ask, "results", "result", texts=[text] if text.strip() else [])
        for file in files:
            await self._check(ask, "results", "result", files=[file])

    async def _check(self, ask: Ask, what: Checked, field: str, **content: Any) -> None:
        if not any(content.values()):
            return
        for own in self._chosen(what, "text" if "texts" in content else "image"):
            if (await ask(FilterQuery(filter=own.model_dump_json(), **content))).blocks:
                raise blocked(field)

    def _chosen(self, what: Checked, kind: str) -> list[Filter]:
        pairs = zip(self._filters, self._reads, strict=True)
        return [own for own, reads in pairs if what in own.checks and (not kind or kind in reads)]


def input_pictures(request: Request) -> list[Tensor]:
    """As the model will see them, at a size that is enough for a classifier."""
    pictures = (decode(field, image.data) for field, image in request.files.items() if field != "mask")
    return [as_tensor(picture, fitted(picture.size, _MAX_PIXELS, 1)) for picture in pictures]
