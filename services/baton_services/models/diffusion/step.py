"""The blocks of a denoise step, across the worker's ranks.

Every rank gets all the rows, and runs its guidance rank's rows and its sequence rank's part of each text and image.
Between calls, followers keep only the keys and values of input pictures.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.backends.threads import run_rows_in_parallel
from baton_services.models.diffusion.attention import attending
from baton_services.models.interfaces import Rows
from baton_services.parallel import sequence
from baton_services.parallel.ranks import Collective, Ranks, on_all_ranks

if TYPE_CHECKING:
    from baton_services.models.diffusion.dit import Dit

_MIN_TOKENS = 2  # a rank pads a stream to this, since the compiler would take an axis of one for another shape


def run_blocks(model: "Dit", hidden: Tensor, rows: Rows, blocks: range) -> Tensor:
    """hidden: [rows, the longest text's tokens and then the image's, width]."""
    ranks, tokens = model.ranks, model.image_tokens(rows.grid)
    scales = [row.scales for row in rows.conditions]
    references = [row.references for row in rows.conditions]
    with use_loras_by_row(scales):
        modulation = model.modulation(rows)
    rope = torch.stack([_aligned_rope(row.rope, hidden.shape[1], tokens) for row in rows.conditions])
    for lengths, run in groupby(blocks, lambda block: model.leading_seen(block, rows)):
        indexes = list(run)
        plans = [_plan(model, hidden, lengths, tokens, number, len(indexes)) for number in range(ranks.guidance)]
        hidden = ranks.call_planned(
            plans, _run_share, hidden, model, modulation, rope, scales, references, lengths, tokens, indexes
        )
    return hidden


def _aligned_rope(rope: Tensor, length: int, image_tokens: int) -> Tensor:
    """Pads a row's text, so that its tokens are where they are in the batch."""
    if len(rope) == length:
        return rope
    return torch.cat([rope[:-image_tokens], rope.new_zeros(length - len(rope), *rope.shape[1:]), rope[-image_tokens:]])


def _local_lengths(ranks: Ranks, lengths: Sequence[int], image_tokens: int) -> tuple[int, int]:
    """A rank's tokens of the longest text, and of the image."""
    text, image = (max(_MIN_TOKENS, sequence.local_length(ranks, tokens)) for tokens in (max(lengths), image_tokens))
    return text if max(lengths) else 0, image


def _plan(
    model: "Dit", hidden: Tensor, lengths: list[int], image_tokens: int, guidance_rank: int, blocks: int
) -> list[Collective]:
    ranks = model.ranks
    plan: list[Collective] = []
    if own := [lengths[row] for row in ranks.rows_of(len(hidden), guidance_rank)]:
        tokens = len(own) * sum(_local_lengths(ranks, own, image_tokens))
        plan = sequence.attention_plan(ranks, tokens, model.heads, model.heads, model.width // model.heads) * blocks
    return [*plan, ("assemble", hidden.numel())]


@on_all_ranks
def _run_share(
    hidden: Tensor,
    model: "Dit",
    modulation: Tensor,
    rope: Tensor,
    scales: list[Scales],
    references: list[Sequence[Tensor]],
    lengths: list[int],
    image_tokens: int,
    blocks: list[int],
) -> Tensor:
    """`lengths` are each row's leading tokens that these blocks see. The tokens after those stay as they are."""
    ranks = model.ranks
    whole = torch.zeros_like(hidden)

    def run(indexes: list[int]) -> None:
        own = slice(indexes[0], indexes[-1] + 1)
        longest = max(lengths[own])
        local = _local_lengths(ranks, lengths[own], image_tokens)

        def streams(x: Tensor) -> list[Tensor]:
            parts = x[own, :longest], x[own, -image_tokens:]
            return [sequence.own_tokens(ranks, part, length) for part, length in zip(parts, local, strict=True)]

        keys = [_unpadded(ranks, local, (length, image_tokens), hidden.device) for length in lengths[own]]
        pictures = [[iter(kv[blocks[0] :]) for kv in row] for row in references[own]]
        with use_loras_by_row(scales[own]), attending(ranks, model.dense_attention, keys, pictures):
            text, image = streams(hidden)
            text, image = model.run(blocks, text, image, modulation[own], torch.cat(streams(rope), dim=1))
        sequence.put_tokens(ranks, whole[own, :longest], text)
        sequence.put_tokens(ranks, whole[own, -image_tokens:], image)
        for row in indexes:
            whole[row, lengths[row] : -image_tokens] = 0

    if rows := list(ranks.rows_of(len(hidden))):
        if ranks.sequence > 1 or model.compiled:  # collectives need one thread, and compiled code all of them
            run(rows)
        else:
            run_rows_in_parallel(run, rows, hidden.device)
    if ranks.rank == 0:
        for row, length in enumerate(lengths):
            whole[row, length:-image_tokens] = hidden[row, length:-image_tokens]
    return ranks.assemble(whole)


def _unpadded(ranks: Ranks, local: Sequence[int], lengths: Sequence[int], device: torch.device) -> Tensor | None:
    """The indexes of a row's real tokens among those that attention gets, or None if all are real.

    Attention gets rank 0's text and image, then rank 1's, and so on.
    """
    if sum(lengths) == ranks.sequence * sum(local):
        return None
    text, image = torch.arange(ranks.sequence * sum(local), device=device).view(ranks.sequence, -1).split(local, dim=1)
    return torch.cat([text.flatten()[: lengths[0]], image.flatten()[: lengths[1]]])
