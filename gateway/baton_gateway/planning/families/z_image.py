"""Z-Image's prompts."""

from types import MappingProxyType

import structlog

from baton.config.checkpoint import Checkpoint
from baton.config.topology import Pipeline
from baton_gateway.planning.families import diffusion, refuse_true_cfg_scale
from baton_gateway.planning.request import Request

log = structlog.get_logger()

_TURBO_SHIFT, _TURBO_STEPS = 3, 9  # the base model's configuration differs only in its shift, which is 6
_NO_GUIDANCE = "This model is distilled to need no guidance, so negative_prompt has no effect unless guidance is given."


class Prompter(diffusion.Prompter):
    strengths = MappingProxyType({"redraw": 0.6, "inpaint": 1.0})

    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        super().__init__(checkpoint, pipeline)
        self._is_turbo = diffusion.fixed_shift(checkpoint) == _TURBO_SHIFT
        if self._is_turbo:
            self.steps = _TURBO_STEPS
            log.info("the checkpoint is configured as Z-Image-Turbo is, so it has that recipe", steps=self.steps)

    def guidance(self, request: Request) -> diffusion.Guidance:
        """Chooses the guidance. Z-Image's scale is 0 for none, where the DiT stage's is 1."""
        if self._is_turbo and request.guidance is None:
            refuse_true_cfg_scale(request)
            return diffusion.Guidance(1, notices=(_NO_GUIDANCE,) if request.negative_prompt else ())
        scale = 5 if request.guidance is None else request.guidance
        return diffusion.Guidance(1 + scale, diffusion.unconditional_text(request, scale, threshold=0))

    def row(self, text: str) -> list[int]:
        turns = [{"role": "user", "content": self.escaper.escape(text)}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": True}
        return self.encode_template(self.tokenizer.apply_chat_template(turns, **options))
