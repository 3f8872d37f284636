"""The size that a stock pipeline draws for a request, and the sizes at which it gets the request's pictures."""

import math
from dataclasses import dataclass

from baton.errors import invalid
from baton.v1.stage_pb2 import PipelineTask
from baton_gateway.planning.edits import REDRAWING_TASKS, Pictures, Size, fitted

_MAX_PIXELS = 4096 * 4096
_USUAL_PIXELS = 1024 * 1024  # a larger picture is drawn again at this area, unless the model's own is larger
_MAX_SEEN_PIXELS = 2048 * 2048  # of a picture that the model only looks at. Pipelines scale it down further


@dataclass(frozen=True)
class Sizes:
    drawn: Size  # a guess, if the pipeline chooses
    is_told: bool  # the pipeline gets `drawn` as its arguments
    images: list[Size]
    notices: tuple[str, ...] = ()


def sizes_for(wanted: Size | None, task: PipelineTask, pictures: Pictures, keeps_input: bool) -> Sizes:
    """`keeps_input` says that the result is scaled to the input's size or to `wanted`, whatever is drawn."""
    own, multiple = (task.size.width, task.size.height), task.size_multiple
    if wanted and math.prod(wanted) > _MAX_PIXELS:
        raise invalid("size", "may have at most {} pixels, got {}x{}".format(_MAX_PIXELS, *wanted))
    seen = [fitted(picture.size, _MAX_SEEN_PIXELS, 1) for picture in pictures.images]
    if "size" not in task.fields and not task.scale:
        ignored = f"This model draws only {own[0]}x{own[1]}." if not seen else "This model chooses the size by itself."
        return Sizes(own, False, seen, () if wanted in (None, own) else (ignored,))
    redraws = task.name in REDRAWING_TASKS or bool(task.scale or task.frame_multiple)
    leading = next(iter(pictures.images if redraws else pictures.control.values()), None)  # it gives the size
    if not (wanted or leading):
        return Sizes(own, False, seen)
    scale = task.scale or 1
    if wanted:
        taken = fitted((wanted[0] // scale, wanted[1] // scale), _MAX_PIXELS, multiple)
    else:
        assert leading
        usual = math.prod(own) if task.frame_multiple else max(_USUAL_PIXELS, math.prod(own))
        taken = fitted(leading.size, min(usual, _MAX_PIXELS // scale**2), multiple)
        wanted = leading.width * scale, leading.height * scale
    drawn = taken[0] * scale, taken[1] * scale
    notice = "This model draws {}x{} in place of {}x{}.".format(*drawn, *wanted)
    notices = () if drawn == wanted or keeps_input else (notice,)
    return Sizes(drawn, "size" in task.fields, [taken] * len(seen) if redraws else seen, notices)
