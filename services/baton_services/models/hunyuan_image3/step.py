"""The blocks of a denoise step, across the worker's ranks.

Every rank gets all the rows, and runs its guidance rank's rows and its sequence rank's tokens of them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from baton_services.backends.lora import Scales, use_loras
from baton_services.backends.threads import run_rows_in_parallel
from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.step_attention import Condition, attention_for
from baton_services.models.interfaces import Grid
from baton_services.parallel import sequence
from baton_services.parallel.ranks import Collective, on_all_ranks

if TYPE_CHECKING:
    from baton_services.models.hunyuan_image3.model import HunyuanImage3


def condition(model: "HunyuanImage3", prefix: Tensor, scales: Scales, grid: Grid) -> Condition:
    """Every guidance rank gets the row's prefix, since any of them may come to run the row."""
    cos_sin = model.rotation(rope.image_positions(prefix.shape[3], model.leading, grid).to(prefix.device))
    return model.ranks.call_and_keep(_own_condition, model, model.ranks.split(prefix, 2), cos_sin, scales)


@on_all_ranks
def _own_condition(model: "HunyuanImage3", prefix: Tensor, cos_sin: Tensor, scales: Scales) -> Condition:
    if model.ranks.sequence > 1:
        prefix = sequence.own_heads(model.ranks, prefix, 2).clone()
    return Condition(prefix, cos_sin, model.leading, scales)


def run_blocks(model: "HunyuanImage3", hidden: Tensor, conditions: Sequence[Condition], layers: range) -> Tensor:
    """hidden: [rows, tokens, width]."""
    plans = [_plan(model, hidden, guidance_rank, len(layers)) for guidance_rank in range(model.ranks.guidance)]
    return model.ranks.call_planned(plans, _run_share, hidden, model, conditions, layers.start, layers.stop)


def _plan(model: "HunyuanImage3", hidden: Tensor, guidance_rank: int, layers: int) -> list[Collective]:
    ranks, kv = model.ranks, model.kv_shape
    tokens = len(ranks.rows_of(len(hidden), guidance_rank)) * sequence.local_length(ranks, hidden.shape[1])
    heads, kv_heads = (len(ranks.shard_range(count)) for count in (model.config.num_attention_heads, kv.heads))
    layer = sequence.attention_plan(ranks, tokens, heads, kv_heads, kv.head_dim)
    if ranks.tensor > 1:
        layer += [("all_reduce", tokens * model.width)] * 2
    plan = layer * layers if tokens else []
    if ranks.size > ranks.tensor:
        plan.append(("assemble", hidden.numel()))
    return plan


@on_all_ranks
def _run_share(
    hidden: Tensor, model: "HunyuanImage3", conditions: Sequence[Condition], start: int, stop: int
) -> Tensor:
    ranks = model.ranks
    if ranks.size == 1 and hidden.is_cpu and not model.model.layers[0].compiled:
        return _run_on_threads(hidden, model, conditions, start, stop)
    if ranks.size == ranks.tensor:
        return _run_rows(hidden, model, conditions, start, stop)
    rows = ranks.rows_of(len(hidden))
    own = slice(rows.start, rows.stop)
    whole = torch.zeros_like(hidden)
    if rows:
        output = _run_rows(hidden[own], model, conditions[own], start, stop)
        if ranks.tensor_rank == 0:  # the other tensor ranks have the same values
            sequence.put_tokens(ranks, whole[own], output)
    return ranks.assemble(whole)


def _run_on_threads(
    hidden: Tensor, model: "HunyuanImage3", conditions: Sequence[Condition], start: int, stop: int
) -> Tensor:
    outputs = {}

    def run(rows: list[int]) -> None:
        own = slice(rows[0], rows[-1] + 1)
        outputs[own.start] = _run_rows(hidden[own], model, conditions[own], start, stop)

    run_rows_in_parallel(run, list(range(len(hidden))), hidden.device)
    return torch.cat([outputs[first] for first in sorted(outputs)]) if len(outputs) > 1 else outputs[0]


def _run_rows(hidden: Tensor, model: "HunyuanImage3", conditions: Sequence[Condition], start: int, stop: int) -> Tensor:
    """Returns this rank's tokens of the rows."""
    ranks, tokens = model.ranks, hidden.shape[1]
    length = sequence.local_length(ranks, tokens)
    x = sequence.own_tokens(ranks, hidden, length)
    cos_sin = sequence.own_tokens(ranks, torch.stack([condition.cos_sin for condition in conditions]), length)
    attend_rows = attention_for(conditions, range(start, stop), model.dense_attention)

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        by_heads = sequence.to_heads(ranks, [part.unflatten(0, (len(x), length)) for part in qkv])
        output = attend_rows(layer, *(part[:, :tokens].transpose(1, 2) for part in by_heads))
        return sequence.to_tokens(ranks, sequence.pad_tokens(output, length * ranks.sequence)).flatten(0, 1)

    with use_loras((condition.scales, length) for condition in conditions):
        return model.model(x.flatten(0, 1), cos_sin.flatten(0, 1), attend, start, stop).view_as(x)
