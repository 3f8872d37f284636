"""`torch.compile` for the repeated blocks of a stock pipeline's denoisers, for any number of rows and tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from baton.errors import unusable
from baton_services.backends.checked import Backends
from baton_services.backends.compiling import attach_alike, compile_function
from baton_services.backends.fp8 import narrowest_dtype
from baton_services.backends.lora import active_loras
from baton_services.stock.blocks import wants_signal
from baton_services.stock.merging import Pass, run_merged
from baton_services.stock.model import StockModel
from baton_services.stock.networks import tensors_in
from baton_services.stock.samples import sample_inputs
from baton_services.stock.trial import TrialRun

_MAX_GRAPHS = 32  # of one class: for one row or several, with a mask or without, and for each of its widths


class CompiledBlocks:
    def __init__(self, model: StockModel, networks: Sequence[nn.Module]) -> None:
        """The blocks run as they are until `compile`."""
        self._model, self._is_on = model, False
        self._blocks = [block for network in networks for block in _repeated_blocks(network)]
        if not self._blocks:
            raise unusable("compile: would do nothing, since this pipeline's network names no blocks that it repeats")
        for block in self._blocks:
            block.forward = partial(self._forward, block)

    @torch.inference_mode()
    def compile(self, backends: Backends) -> None:
        """Compiles them on each task's passes, alone and merged, and checks the outputs against the plain ones."""
        attach_alike(self._blocks)
        with self._model.imitating():
            passes = list(self._warm_up_passes())
        largest = [own.abs().max() for run in passes for own in tensors_in(run())]

        def trial(compiled: bool) -> Tensor:
            self._is_on = compiled
            outputs = (own.flatten() for run in passes for own in tensors_in(run()))
            return torch.cat([output / scale for output, scale in zip(outputs, largest, strict=True)])

        dtype = narrowest_dtype(self._model.modules, self._model.dtype)
        # Sizes that happen to be equal in a trial need not be so in a request.
        no_ducks = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with no_ducks, torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            self._is_on = backends.choose("blocks", trial, False, {"compiled": True}, dtype)

    def _warm_up_passes(self) -> Iterator[Callable[[], Any]]:
        model = self._model
        for task in model.findings.tasks:
            requests = [sample_inputs(model, task, number) for number in range(3)]
            if "guidance" in requests[0].values:  # a guided pass may have two rows, and an unguided one only one
                requests.append(replace(requests[0], values={**requests[0].values, "guidance": 1.0}))
            runs = [TrialRun(model, inputs, 0, to_the_end=not number) for number, inputs in enumerate(requests)]
            for run in runs:
                for structure, (own, _) in run.passes.items():
                    if own.call.network not in model.findings.denoisers:
                        continue
                    yield partial(own.call.function, *own.call.args, **own.call.kwargs)
                    first: Pass = runs[0].passes.get(structure, (own, None))[0]
                    layout = model.findings.layouts.get(structure)
                    if layout and first is not own and first.key(layout) == own.key(layout):
                        yield partial(run_merged, [first, own], layout)

    def _forward(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on or active_loras() or wants_signal():  # which adapters apply differs from pass to pass
            return type(block).forward(block, *args, **kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, _with_plain_strides, (args, kwargs))
        return compile_function(type(block).forward, dynamic=True)(block, *args, **kwargs)


def _repeated_blocks(network: Any) -> list[nn.Module]:
    names = getattr(network, "_repeated_blocks", None) or getattr(network, "_no_split_modules", None) or ()
    stacks = (stack for stack in network.modules() if isinstance(stack, nn.ModuleList))
    return [block for stack in stacks for block in stack if type(block).__name__ in names]


def _with_plain_strides(x: Tensor) -> Tensor:
    """Compiled code is tied to strides, even those of an axis of one, and to the tensor that a view is of."""
    return x.flatten().view(x.shape).detach()
