"""`torch.compile` for diffusers' blocks. Those of one class share their code, for any number of rows and tokens."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from baton_services.backends.checked import Backends
from baton_services.backends.compiling import attach_alike, compile_function
from baton_services.backends.fp8 import narrowest_dtype
from baton_services.backends.lora import active_loras
from baton_services.models.diffusion.attention import attending
from baton_services.parallel.ranks import ALONE

if TYPE_CHECKING:
    from baton_services.models.diffusion.dit import Dit

_WARM_UP_TOKENS = {"cpu": (40, 256), "cuda": (136, 4096)}  # of text and image. The code is tuned for these


@torch.inference_mode()
def compile_blocks(model: "Dit", backends: Backends) -> None:
    """Compiles the blocks, warms them up and checks them. Each rank does so alone, with no collectives."""
    stack = model.stack()
    attach_alike(stack)
    for block in stack:
        block.forward = partial(_forward, model, block)
    first_of_class = {type(block): index for index, block in reversed(list(enumerate(stack)))}

    def run(compiled: bool) -> list[Tensor]:
        model.compiled = compiled
        outputs = []
        for rows in (2, 1):  # the compiler takes an axis of one for another shape
            inputs = _random_inputs(model, rows)
            with attending(ALONE, model.dense_attention, [None] * rows):
                for index in first_of_class.values():
                    outputs += [output.flatten() for output in model.run([index], *inputs)]
        return outputs

    largest = [output.abs().max() for output in run(False)]  # so that one stream's outliers hide nothing in another

    def trial(compiled: bool) -> Tensor:
        return torch.cat([output / scale for output, scale in zip(run(compiled), largest, strict=True)])

    model.compiled = backends.choose("blocks", trial, False, {"compiled": True}, narrowest_dtype(model, model.dtype))


def _random_inputs(model: "Dit", rows: int) -> list[Tensor]:
    """The text, the image, the modulation and the RoPE."""
    generator = torch.Generator().manual_seed(0)
    text, image = _WARM_UP_TOKENS[model.device.type]
    shapes = [(text, model.width), (image, model.width), (model.modulation_width,)]
    inputs = [torch.randn(rows, *shape, generator=generator).to(model.device, model.dtype) for shape in shapes]
    angles = torch.randn(rows, text + image, model.width // model.heads // 2, generator=generator)
    return [*inputs, torch.stack([angles.cos(), angles.sin()], dim=-1).to(model.device)]


def _forward(model: "Dit", block: nn.Module, *arguments: Tensor | None) -> Any:
    if not model.compiled or active_loras():  # which adapters apply differs from pass to pass
        return type(block).forward(block, *arguments)
    return compile_function(type(block).forward)(block, *(x if x is None else _with_free_sizes(x) for x in arguments))


def _with_free_sizes(x: Tensor) -> Tensor:
    """Marks the rows and the tokens as dynamic. Compiled code is also tied to strides, even those of an axis of one."""
    x = x.flatten().view(x.shape)
    torch._dynamo.maybe_mark_dynamic(x, [0, 1] if x.ndim > 2 else [0])
    return x
