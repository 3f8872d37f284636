"""Qwen-Image's prompts. Its encoder was trained with this instruction, whose tokens the DiT is not shown."""

from types import MappingProxyType

from baton.errors import invalid
from baton_gateway.planning.families import diffusion
from baton_gateway.planning.request import Request

_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Prompter(diffusion.Prompter):
    drop = 34
    strengths = MappingProxyType({"redraw": 0.6, "inpaint": 0.6})

    def guidance(self, request: Request) -> diffusion.Guidance:
        """Chooses the guidance. As in diffusers, the default scale applies only with a negative prompt."""
        field, given = "guidance", request.guidance
        if request.true_cfg_scale is not None:  # the pipeline's own name for it
            if given not in (None, 1):
                raise invalid("true_cfg_scale", "is this model's one scale of guidance, and another is given too")
            field, given = "true_cfg_scale", request.true_cfg_scale
        scale = (4 if "negative_prompt" in request.options else 1) if given is None else given
        return diffusion.Guidance(scale, diffusion.unconditional_text(request, scale, default=" ", field=field))

    def row(self, text: str) -> list[int]:
        return self.encode_template(_TEMPLATE.format(self.escaper.escape(text)))
