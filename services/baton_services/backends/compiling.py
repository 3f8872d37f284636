"""`torch.compile` for the parts of a block that lie between attention and the all-reduces.

All the blocks share a part's code, so compiling takes as long for 32 as for one.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar, cast

import structlog
import torch
from torch import Tensor, nn

from baton_services.backends.lora import LoraStack, active_loras

log = structlog.get_logger()

Method = TypeVar("Method", bound=Callable[..., Any])
MAX_VALUES = torch.iinfo(torch.int32).max  # Inductor's GPU code is valid only while int32 can index every tensor


def compiled_region(method: Method) -> Method:
    """Decorates a method whose arguments are tensors [tokens, ...].

    It runs compiled once its module's `compiled` is set. If it treats each token alone, the module may also set
    `widest_row`, the most values that any tensor in it has for a token. A pass too long for int32 then runs in parts.
    """

    def run_compiled(module: nn.Module, *tensors: Tensor) -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compile_function(method)(module, *tensors)

    @wraps(method)
    def run(module: nn.Module, *tensors: Tensor) -> Any:
        if not getattr(module, "compiled", False) or active_loras():  # which adapters apply differs from pass to pass
            return method(module, *tensors)
        most_tokens = MAX_VALUES // getattr(module, "widest_row", 1)
        if len(tensors[0]) <= most_tokens:
            return run_compiled(module, *tensors)
        count = -(-len(tensors[0]) // most_tokens)
        parts = zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)
        results = [run_compiled(module, *part) for part in parts]
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(torch.cat(pieces) for pieces in zip(*results, strict=True))

    return cast(Method, run)


@cache
def compile_function(method: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """A worker never compiles for a request, so arguments that fail every guard run eagerly. It then warns, once."""
    warned = False

    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        if not torch.compiler.is_compiling() and not warned:
            warned = True
            shapes = [list(tensor.shape) for tensor in (*args, *kwargs.values()) if isinstance(tensor, Tensor)]
            log.warning("no compiled code fits a pass, so it runs eagerly", part=method.__qualname__, shapes=shapes)
        return method(module, *args, **kwargs)

    # Dynamo limits the graphs of a code object, so each method gets its own.
    watched.__code__ = watched.__code__.replace(co_name=method.__qualname__)
    return torch.compile(watched, fullgraph=True, dynamic=dynamic)


def attach_alike(blocks: Sequence[nn.Module]) -> None:
    """Gives a layer an empty stack of adapters if another block's has one. Otherwise they could not share code."""
    layers = [(name, layer) for block in blocks for name, layer in block.named_modules() if hasattr(layer, "weight")]
    adapted = {name for name, layer in layers if "forward" in vars(layer)}
    for name, layer in layers:
        if name in adapted and "forward" not in vars(layer):
            LoraStack({"": (torch.empty(0, 0), torch.empty(0, 0))}).attach(layer)
