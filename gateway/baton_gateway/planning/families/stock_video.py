"""A video's length, rate and format."""

from baton.config.limits import MAX_VIDEO_PIXELS
from baton.errors import invalid
from baton.v1.stage_pb2 import PipelineTask, VideoFormat
from baton_gateway.planning.request import Request


def frames_for(request: Request, task: PipelineTask, pixels: int, notices: list[str]) -> int:
    """`pixels` are one frame's."""
    wanted, multiple = request.options.get("frames", task.size.frames), task.frame_multiple
    if seconds := request.template.seconds:
        wanted = round(seconds * request.options.get("fps", task.fps) / multiple) * multiple + 1
    frames = (wanted - 1) // multiple * multiple + 1
    if frames != wanted:
        notices.append(f"This model's videos have one frame more than a multiple of {multiple}, so it makes {frames}.")
    if (total := frames * pixels * request.output["n"]) > MAX_VIDEO_PIXELS:
        raise invalid("frames", f"makes {total} pixels in all; the limit is {MAX_VIDEO_PIXELS}")
    return frames


def format_for(request: Request, task: PipelineTask) -> VideoFormat:
    kind = request.output["format"] if request.options.get("format", "").strip() else "mp4"
    if kind == "jpeg":
        raise invalid("format", "must be mp4, webp or png for a video")
    return VideoFormat(format=kind, fps=request.options.get("fps", task.fps), quality=request.output["quality"])
