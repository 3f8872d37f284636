"""The last stop of a request's events before its caller: they are counted, held for the filters, and marked."""

from functools import partial

from baton.rpc.tensors import CHUNK_BYTES
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import FilterAnswer, FilterQuery
from baton_gateway.api.call import DECODERS, Call
from baton_gateway.planning.request import Request
from baton_gateway.routing.failover import Route
from baton_gateway.routing.fleet import RouteHints
from baton_gateway.safeguards.filters import input_pictures
from baton_gateway.safeguards.marking import EDITED, GENERATED, marked

NO_PREVIEWS = "This model's results are filtered, so there are no previews."


class Delivery:
    def __init__(self, call: Call, message: pb.GenerateRequest) -> None:
        self._call, self._message, self._filters = call, message, call.model.filters
        self._held: list[pb.GenerateResponse] = []
        self._holds: tuple[str, ...] = ()  # the kinds of event that wait for the filters
        self._pieces: list[bytes] = []
        self._xmp = GENERATED

    @property
    def hides_previews(self) -> bool:
        """A preview that passes a filter may still show most of a result that does not."""
        return "image" in self._holds

    async def check_inputs(self, request: Request) -> None:
        filters = self._filters
        if request.has_images:
            self._xmp = EDITED
        if not filters:
            return
        await filters.load(self._ask)
        filters.refuse_unreadable(self._message, request)
        await filters.check_prompts(self._ask, self._message)
        if filters.checks("images") and request.files:
            pictures = await DECODERS.run(self._call.share, partial(input_pictures, request))
            await filters.check_images(self._ask, pictures)
        if filters.checks("results"):
            self._holds = ("image", "text") if filters.checks("results", "text") else ("image",)

    async def write(self, response: pb.GenerateResponse) -> None:
        self._call.usage.note(response)
        if response.WhichOneof("event") in self._holds:
            self._held.append(response)
        else:
            await self._send(response)

    async def end(self, done: pb.GenerateResponse) -> None:
        self._call.usage.note_done(done.done, self._call.model.stage_kinds)
        if self._held:
            files, pieces = [], []
            for chunk in (response.image for response in self._held if response.HasField("image")):
                pieces.append(chunk.data)
                if chunk.last:
                    files.append(b"".join(pieces))
                    pieces.clear()
            await self._filters.check_results(self._ask, "".join(own.text.text for own in self._held), files)
        for response in self._held:
            await self._send(response)
        done.done.prompt_is_private = not self._call.settings.save_prompts
        await self._call.caller.write(done)

    async def _send(self, response: pb.GenerateResponse) -> None:
        if not (self._call.settings.mark_generated and response.HasField("image")):
            return await self._call.caller.write(response)
        self._pieces.append(response.image.data)
        if response.image.last:
            data, self._pieces = marked(b"".join(self._pieces), response.image, self._xmp), []
            for start in range(0, len(data), CHUNK_BYTES):
                piece = pb.GenerateResponse(image=response.image)
                piece.image.data, piece.image.last = data[start : start + CHUNK_BYTES], start + CHUNK_BYTES >= len(data)
                await self._call.caller.write(piece)

    async def _ask(self, query: FilterQuery) -> FilterAnswer:
        call, fleet, answers = self._call, self._call.model.fleet, []

        async def attempt(route: Route) -> None:
            answers.append(await self._filters.ask(route.replicas[fleet.main_pool.stage.id], query, call.caller))

        await call.failover.run(fleet, RouteHints(), self._message, attempt)
        return answers[0]
