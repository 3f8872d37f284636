"""An `EncoderModel` around one of transformers' text encoders."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from baton_services.models.interfaces import Tensors, TensorSpec
from baton_services.offload.offloader import Offloader
from baton_services.weights.build import BuildConfig, Work


class Encoder(nn.Module):
    context_length = 1024

    def __init__(self, network: Any, width: int) -> None:
        super().__init__()
        self.network = network
        self.vocab_size: int = network.config.vocab_size
        self.reads: dict[str, TensorSpec] = {}
        self.writes = {"hidden_states": TensorSpec((None, width))}
        self.adaptable: dict[str, nn.Module] = {"text_encoder": network}  # by the prefix in a LoRA file

    def ready(self, build: BuildConfig) -> Self:
        self.device, self.dtype = build.device, build.dtype
        return self

    def components(self) -> dict[Work, list[nn.Module]]:
        return {"encode": list(self.adaptable.values())}

    def offload(self, offloader: Offloader) -> None:
        self.offloader = offloader
        for network in self.adaptable.values():
            visitor = offloader.add("encode", network)
        visitor.take_turns_in(self, "encode")

    def hidden_states(self, ids: Tensor) -> Tensor:
        """[texts, tokens] to [texts, tokens, width]."""
        return self.network(input_ids=ids, use_cache=False).last_hidden_state

    def encode(self, texts: Sequence[Sequence[int]], inputs: Sequence[Tensors]) -> list[dict[str, Tensor]]:
        """Encodes the texts as one batch.

        Padding needs no mask: in a causal encoder no token sees it, and the other encoders' texts all have one length.
        """
        longest = max(map(len, texts))
        ids = torch.tensor([[*text, *[0] * (longest - len(text))] for text in texts], device=self.device)
        padded = self.hidden_states(ids).to(self.dtype)
        return [{"hidden_states": own[: len(text)]} for own, text in zip(padded, texts, strict=True)]
