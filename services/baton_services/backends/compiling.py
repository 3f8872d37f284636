"""`torch.compile` for the parts of a block that lie between attention and the all-reduces.

All the blocks share a part's code, so compiling takes as long for 32 as for one.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from baton_services.backends.lora import active_loras

Method = TypeVar("Method", bound=Callable[..., Any])


def compiled_region(method: Method) -> Method:
    """Decorates a method whose arguments are tensors [tokens, ...].

    It runs compiled once its module's `compiled` is set.
    """
    compiled = cache(lambda: torch.compile(method, fullgraph=True))

    @wraps(method)
    def run(module: nn.Module, *tensors: Tensor) -> Any:
        if not getattr(module, "compiled", False) or active_loras():  # which adapters apply differs from pass to pass
            return method(module, *tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled()(module, *tensors)

    return cast(Method, run)
