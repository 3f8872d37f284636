"""A transformers model as the AR stage sees it: the flat batch goes in as one sequence with its own positions."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from baton_services.models.interfaces import Attend, AttentionParams, Batch, KvShape
from baton_services.parallel.ranks import ALONE

ATTENTION = "baton"


def delegate_attention(
    module: nn.Module, *arguments: Any, baton: Callable[..., Tensor] | None = None, **options: Any
) -> Any:
    """Calls the `baton` argument of the forward call, which transformers passes on to its attention function."""
    if baton is None:
        raise TypeError("its layers do not pass arguments on to their attention")
    return baton(*arguments, **options), None


AttentionInterface.register(ATTENTION, delegate_attention)


class CausalLm:
    ranks = ALONE

    def __init__(
        self,
        network: PreTrainedModel,
        kv_shape: KvShape,
        attention_params: Sequence[AttentionParams],
        context_length: int,
    ) -> None:
        self.network = network
        self.kv_shape = kv_shape
        self.attention_params = attention_params
        self.context_length = context_length
        self._table = network.get_input_embeddings()
        self.vocab_size, self.width = self._table.get_parameter("weight").shape
        self.takes_embeddings = True
        rope = getattr(network.config.get_text_config(), "rope_parameters", None) or {}
        self.position_axes = len(rope.get("mrope_section", ()))  # of `Batch.position_ids`, in a CUDA graph
        self.device, self.dtype = network.device, network.dtype

    def forward(self, batch: Batch, attend: Attend) -> tuple[Tensor, Tensor | None]:
        ids, output_indices = batch.ids, batch.output_indices
        layers = count()  # by call, since some models run a module twice

        def insert(table: nn.Module, arguments: Any, embedded: Tensor) -> None:
            for run in batch.inserts:
                run.write(embedded[0])

        def attention(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
            """[1, heads, tokens, d] to [1, tokens, heads, d]."""
            own_queries = self._fit(queries)
            if narrowed := len(own_queries) < len(ids):  # Gemma 4's last layers run only on `output_indices`
                own_queries = own_queries.new_zeros(len(ids), *own_queries.shape[1:]).index_copy_(
                    0, output_indices, own_queries
                )
            attended = attend(next(layers), own_queries, self._fit(keys), self._fit(values))
            attended = attended[output_indices] if narrowed else attended
            return attended[None, :, :, : values.shape[3]].contiguous()

        with ExitStack() as hooks:
            if batch.inserts:
                hooks.enter_context(self._table.register_forward_hook(insert))
            if batch.needs_hidden:  # the head gets all of `output_indices`, and most of them need no logits
                head: Any = self.network.get_output_embeddings()
                hooks.enter_context(
                    head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, batch.logits_indices])
                )
            output = self.network(
                input_ids=ids[None],
                position_ids=batch.positions[None] if batch.position_ids is None else batch.position_ids.T[:, None],
                use_cache=False,
                logits_to_keep=output_indices,
                output_hidden_states=batch.needs_hidden,
                baton=attention,
            )
        if not batch.needs_hidden:
            return output.logits[0].float(), None
        hidden = output.hidden_states[-1][0]
        return output.logits[0].float(), hidden if len(hidden) < len(ids) else hidden[output_indices]

    def encode_image(self, ids: Tensor, views: Sequence[Tensor]) -> Tensor:
        raise TypeError("a language model takes no images")

    def _fit(self, x: Tensor) -> Tensor:
        """[1, heads, tokens, d] to the store's [tokens, heads, d].

        Narrow heads are padded with zeros, and a layer with few heads repeats them.
        """
        x = x[0].transpose(0, 1)
        _, heads, d = x.shape
        if heads < self.kv_shape.heads:
            x = x.repeat_interleave(self.kv_shape.heads // heads, dim=1)
        return F.pad(x, (0, self.kv_shape.head_dim - d)) if d < self.kv_shape.head_dim else x
