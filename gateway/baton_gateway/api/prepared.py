"""A request that has been planned, and the plan that the choices of one prompt share."""

import asyncio
import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.adapter_versions import VersionChoice
from baton_gateway.planning.families import Work
from baton_gateway.planning.plan import Scales
from baton_gateway.planning.request import Request, random_seed
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.fleet import RouteHints


@dataclass(frozen=True)
class Prepared:
    """A request that is ready for one model's stages."""

    model: ServedModel
    message: pb.GenerateRequest
    request: Request
    scales: Scales
    work: Work
    hints: RouteHints
    versions: VersionChoice  # the choices of one prompt share it
    drawing: pb.GenerateRequest | None = None  # when this one rewrites the prompt: the request that follows it
    drawn: "Prepared | None" = None  # that one's plan with the prompt as it was given

    @property
    def cost(self) -> dict[str, int]:
        """What is known of its usage before it runs, in the units of a budget."""
        tokens = {"tokens": self.work.prompt_tokens}
        if not (dit := (self.drawn or self).work.dit):
            return tokens
        pixels = min(size.width * size.height * max(1, size.frames) for size in dit.sizes)
        return tokens | {"images": dit.n, "pixels": dit.n * pixels}

    @property
    def video(self) -> dict[str, float]:
        if not ((dit := (self.drawn or self).work.dit) and dit.HasField("video")):
            return {}
        size = dit.sizes[0]
        return {"width": size.width, "height": size.height, "frames": size.frames, "fps": dit.video.fps}

    def with_notices(self, notices: Iterable[str]) -> "Prepared":
        return replace(self, work=replace(self.work, notices=(*notices, *self.work.notices)))


class SharedPlan:
    """For requests that differ only in their seeds. The first fills it, so the prompt is tokenized once."""

    def __init__(self) -> None:
        self.filled = asyncio.Event()

    def fill(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self.filled.set()

    def copy_for(self, message: pb.GenerateRequest) -> Prepared:
        """Copies all that running a request changes."""
        shared = self._prepared
        seed = message.seed if message.HasField("seed") else random_seed()
        drawing = copy.copy(shared.drawing)
        if drawing is not None:
            drawing.seed = seed
        request = replace(shared.request, seed=seed)
        return replace(shared, request=request, work=shared.work.copy_with_seed(seed), drawing=drawing)
