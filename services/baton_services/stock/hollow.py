"""Networks without their weights.

A pipeline reads the configuration, the dtype and the device of networks that it does not run in this stage. A hollow
network has those, and all its weights are views of one number. That is NaN, so that no use of it goes unnoticed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from baton_services.stock.networks import NetworkCall

_WRITTEN_TOKENS = 4


def hollow_out(network: nn.Module, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Takes a network whose parameters are on the meta device. Returns the one number."""
    number = torch.full((), torch.nan, device=device, dtype=dtype)
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = number.expand(weight.shape)  # type: ignore[assignment]
        for name, buffer in list(module.named_buffers(recurse=False)):
            is_stored = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
            module._buffers[name] = number.expand(buffer.shape) if is_stored else buffer.to(device)
    return number


class Imitation(TorchFunctionMode):
    """Gives a hollow encoder's linear layers random outputs at next to no cost, so a trial gets true shapes."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        by_token = torch.randn(*x.shape[:-1], 1, generator=self._generator).to(x)
        by_channel = torch.randn(2, len(weight), generator=self._generator).to(x)
        return torch.addcmul(by_channel[0], by_token, by_channel[1])


def imitate_writing(network: Any, call: NetworkCall) -> Any:
    """Random logits never end a text, so it writes only a few tokens.

    A head with a vocabulary of its own writes a picture's tokens. All of those are needed, so the last is repeated.
    """
    wanted = call.kwargs.get("max_new_tokens") or _WRITTEN_TOKENS
    written = min(wanted, _WRITTEN_TOKENS)
    ids = call.function(*call.args, **call.kwargs | {"max_new_tokens": written, "min_new_tokens": written})
    if len(network.get_output_embeddings().weight) == len(network.get_input_embeddings().weight):
        return ids
    return torch.cat([ids, ids[:, -1:].expand(-1, wanted - written)], dim=1)
