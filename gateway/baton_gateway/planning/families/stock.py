"""Requests for a stock pipeline that takes no prompt, such as DDPM. The worker reports its size and default steps."""

from baton.config.checkpoint import Checkpoint
from baton.config.limits import PROMPT_FIELDS
from baton.config.options import names_in
from baton.config.step_caches import backend_name
from baton.config.topology import Pipeline
from baton.errors import invalid
from baton.v1.stage_pb2 import DitWork
from baton_gateway.planning.families import BasePrompter, Work, by_stage
from baton_gateway.planning.request import Request

_TAKEN = ["seed", "steps", "n", "size", "format", "quality", "previews"]
# The gateway has acted on these, or has let through only a value that asks for nothing.
_SETTLED = ["model", "adapters", "mode", "temperature", *names_in("routing")]
_NO_PROMPT = "this model takes no prompt, and draws from its seed alone"


class Prompter(BasePrompter):
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self.tasks = ["image", "unconditional"]
        self._pipeline = pipeline

    def work(self, request: Request) -> Work:
        notices = _check_options(request)
        model = request.dit_info
        assert model
        dit = DitWork(
            sizes=[model.size], steps=request.steps or model.default_steps, seed=request.seed, **request.output
        )
        if request.size not in (None, (model.size.width, model.size.height)):
            notices.append(f"This model draws only {model.size.width}x{model.size.height}.")
        if dit.previews and not model.previews:
            dit.previews = 0
            notices.append("This model's scheduler makes no guess at the finished image, so there are no previews.")
        return Work(stages=by_stage(self._pipeline, [dit]), prompt_tokens=0, notices=tuple(notices))


def _check_options(request: Request) -> list[str]:
    """Refuses any option that the pipeline would ignore. Returns notices."""
    notices = []
    for name, value in request.options.items():
        if name in _TAKEN or name in _SETTLED:
            continue
        if name == "cache_backend" and not backend_name(value):
            continue
        if name in ("prompt", "negative_prompt") and not value.strip():
            continue
        if name == "prompt" and request.template.lenient:  # OpenAI's clients must send one
            notices.append("This model takes no prompt, so the prompt has no effect.")
        elif name in PROMPT_FIELDS:
            raise invalid(name, _NO_PROMPT)
        else:
            raise invalid(name, f"this model has no use for it; it takes {', '.join(_TAKEN)}")
    return notices
