"""A transformers model as the AR stage sees it: the flat batch goes in as one sequence with its own positions."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from baton_services.models.interfaces import Attend, KvShape, Scoring

ATTENTION = "baton"


def through_caller(
    module: nn.Module, *arguments: Any, baton: Callable[..., Tensor] | None = None, **options: Any
) -> Any:
    """transformers hands a forward call's extra arguments on to its attention function."""
    if baton is None:
        raise TypeError("its layers do not pass arguments on to their attention")
    return baton(*arguments, **options), None


AttentionInterface.register(ATTENTION, through_caller)


class CausalLm:
    def __init__(
        self, network: PreTrainedModel, kv_shape: KvShape, scorings: Sequence[Scoring], context_length: int
    ) -> None:
        self.network = network
        self.kv_shape = kv_shape
        self.scorings = scorings
        self.context_length = context_length
        self.vocab_size = len(network.get_input_embeddings().weight)  # type: ignore[arg-type]
        self.device, self.dtype = network.device, network.dtype

    def read(self, ids: Tensor, positions: Tensor, attend: Attend, wanted: Tensor) -> Tensor:
        layers = count()  # by call, since some models run a module twice

        def attention(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
            """[1, heads, tokens, d] to [1, tokens, heads, d]."""
            asking = self._fit(queries)
            if narrowed := len(asking) < len(ids):  # Gemma 4's last layers run only on the wanted tokens
                asking = asking.new_zeros(len(ids), *asking.shape[1:]).index_copy_(0, wanted, asking)
            seen = attend(next(layers), asking, self._fit(keys), self._fit(values))
            seen = seen[wanted] if narrowed else seen
            return seen[None, :, :, : values.shape[3]].contiguous()

        output = self.network(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted, baton=attention
        )
        return output.logits[0].float()

    def _fit(self, x: Tensor) -> Tensor:
        """[tokens, heads, d] in the store's shape: zeros widen narrow heads, and a layer with few repeats them."""
        x = x[0].transpose(0, 1)
        _, heads, d = x.shape
        if heads < self.kv_shape.heads:
            x = x.repeat_interleave(self.kv_shape.heads // heads, dim=1)
        return F.pad(x, (0, self.kv_shape.head_dim - d)) if d < self.kv_shape.head_dim else x
