"""The blocks of a denoise step, across the worker's ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from baton_services.backends.lora import Scales, use_loras
from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.step_attention import Condition, attention_for, rotation_for
from baton_services.models.interfaces import Grid
from baton_services.parallel.ranks import on_all_ranks

if TYPE_CHECKING:
    from baton_services.models.hunyuan_image3.model import HunyuanImage3


def condition(model: "HunyuanImage3", prefix: Tensor, scales: Scales, grid: Grid) -> Condition:
    cos_sin = model.rotation(rope.image_positions(prefix.shape[3], model.leading, grid).to(prefix.device))
    return model.ranks.call_and_keep(Condition, model.ranks.split(prefix, 2), cos_sin, model.leading, scales)


def run_blocks(model: "HunyuanImage3", hidden: Tensor, conditions: Sequence[Condition], layers: range) -> Tensor:
    return model.ranks.call(_run, hidden, model, conditions, layers.start, layers.stop, all_reduces=2 * len(layers))


@on_all_ranks
def _run(hidden: Tensor, model: "HunyuanImage3", conditions: Sequence[Condition], start: int, stop: int) -> Tensor:
    attend = attention_for(conditions, model.leading, start, stop)
    with use_loras((condition.scales, hidden.shape[1]) for condition in conditions):
        return model.model(hidden.flatten(0, 1), rotation_for(conditions), attend, start, stop).view_as(hidden)
