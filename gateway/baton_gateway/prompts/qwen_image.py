"""Qwen-Image's prompts. Its encoder was trained with this instruction, whose tokens the DiT is not shown."""

from baton_gateway.prompts import diffusion
from baton_gateway.request import Request

_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Prompter(diffusion.Prompter):
    drop = 34

    def guidance(self, request: Request) -> diffusion.Guidance:
        """The pipeline's default scale applies only beside a negative prompt."""
        scale = (4 if request.given_negative else 1) if request.guidance is None else request.guidance
        return diffusion.Guidance(scale, diffusion.two_rows(request, scale, unsaid=" "))

    def row(self, text: str) -> list[int]:
        return self.framed(_TEMPLATE.format(self.escaper.escape(text)))
