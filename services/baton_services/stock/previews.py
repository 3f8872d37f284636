"""Turns a guess at the finished latents into a picture, with the pipeline's own code.

Only the pipeline knows how its latents are packed and scaled. So a second call runs it with the guess as every step's
result. That call makes no pass: it gets the image's latest outputs again, which no longer matter.
"""

from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from baton_services.stock.networks import NetworkCall, cloned, tensors_in
from baton_services.stock.pipeline_call import PipelineCall
from baton_services.stock.steps import StepWatcher

Outputs = dict[tuple[Hashable, ...], Any]  # the latest output of each kind of pass


def kind_of(call: NetworkCall) -> tuple[Hashable, ...]:
    modes = [value for value in call.kwargs.values() if isinstance(value, str)]
    return call.network, *modes, *(tensor.shape for tensor in tensors_in([call.args, call.kwargs]))


@dataclass(frozen=True)
class Preview:
    start: Callable[[StepWatcher], PipelineCall]  # starts the image's call anew
    guess: Tensor
    outputs: Outputs

    @torch.inference_mode()
    def draw(self) -> PIL.Image.Image:
        with closing(self.start(StepWatcher({0: self.guess}))) as call:
            while request := call.run_until(lambda request: request.is_pass):
                call.resume(self._output(call, request))
            return call.result

    def _output(self, call: PipelineCall, request: NetworkCall) -> Any:
        if (kind := kind_of(request)) in self.outputs:
            return cloned(self.outputs[kind])
        try:
            return call.answer(request)  # one that the image has not come to yet
        except Exception:  # it reads what an earlier pass would have kept, such as the prompt's keys and values
            return cloned([output for own, output in self.outputs.items() if own[0] == request.network][-1])
