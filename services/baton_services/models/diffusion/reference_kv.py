"""The keys and values of an input picture, which are computed once and which every denoise step attends to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.models.diffusion.attention import attending
from baton_services.models.diffusion.dit import Dit
from baton_services.parallel import sequence
from baton_services.parallel.ranks import ALONE, on_all_ranks

_PADDING = 2  # tokens in place of the text, since compiled blocks and 8-bit products take no empty stream


@on_all_ranks
def reference_kv(model: Dit, image: Tensor, modulation: Tensor, rope: Tensor, scales: Scales) -> Tensor:
    """Runs the blocks on image [1, tokens, width], with no text. Returns [blocks, 2, tokens, this rank's heads, d].

    Each rank runs the whole pass by itself, and keeps the heads that it attends with.
    """
    ranks, tokens = model.ranks, image.shape[1]
    state = image.new_empty(model.depth, 2, tokens, model.heads // ranks.sequence, model.width // model.heads)
    unwritten = iter(state)

    def record(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is [1, heads, tokens, d]."""
        next(unwritten).copy_(sequence.own_heads(ranks, torch.cat([keys, values]), dim=1).transpose(1, 2))
        return model.dense_attention(queries, keys, values)

    padding = image.new_zeros(1, _PADDING, model.width)
    unpadded = torch.arange(_PADDING, _PADDING + tokens, device=image.device)
    with use_loras_by_row([scales]), attending(ALONE, record, [unpadded]):
        model.run(range(model.depth), padding, image, modulation, F.pad(rope, (0, 0, 0, 0, _PADDING, 0)))
    return state
