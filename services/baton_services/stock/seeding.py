"""Keeps a request's random numbers its own where a pipeline would draw them from torch's global generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DRAWS = {torch.randn, torch.rand, torch.randint, torch.randperm, torch.randn_like, torch.rand_like}
_DRAWS |= {torch.normal, torch.bernoulli, torch.multinomial, Tensor.multinomial, Tensor.normal_, Tensor.uniform_}


class SeededDraws(TorchFunctionMode):
    """Within it, a draw that names no generator gives what it would after `torch.manual_seed(seed)`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}  # empty until something is drawn

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            like = args[0].device if args and isinstance(args[0], Tensor) else "cpu"
            device = torch.device(kwargs.get("device") or like)
            if device not in self.generators:
                self.generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = kwargs | {"generator": self.generators[device]}
        return func(*args, **kwargs)
