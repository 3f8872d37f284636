"""What an AR stage takes from an upstream: more of its prompt."""

import hashlib
from collections.abc import Sequence

import torch

from baton.config.limits import NO_ID
from baton.errors import invalid
from baton.rpc.tensors import to_message
from baton.v1.stage_pb2 import Prompt
from baton_services.models.interfaces import SequenceModel, Tensors, TensorSpec
from baton_services.runtime.device import CPU
from baton_services.transfer.tensors import to_raw


class PromptReader:
    """The `Reader` for an AR stage. The tensors stay on the host, like the rest of a prompt."""

    device = CPU
    dtype = torch.float32

    def __init__(self, model: SequenceModel) -> None:
        self.context_length = model.context_length
        self.reads = {"token_ids": TensorSpec((None,), upper_bound=model.vocab_size)}
        if model.takes_embeddings:
            self.reads["hidden_states"] = TensorSpec((None, model.width))


def extend_prompt(prompt: Prompt, rows: Sequence[Tensors]) -> None:
    """Appends the upstream's hidden states, as embeddings, and then its tokens."""
    if len(rows) > 1 or (rows and prompt.unconditional_ids):
        raise invalid("upstream", "an AR stage that has one runs a single guidance row")
    for tensors in rows:
        if "hidden_states" in tensors:
            length, raw = len(tensors["hidden_states"]), to_raw(tensors["hidden_states"])
            identity = hashlib.sha256(b"upstream " + raw.data.tobytes()).digest()
            prompt.features.add(identity=identity, start=len(prompt.ids), length=length, embeddings=to_message(raw))
            prompt.ids.extend([NO_ID] * length)
        if "token_ids" in tensors:
            prompt.ids.extend(tensors["token_ids"].tolist())
