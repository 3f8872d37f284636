"""The bytes that a rank's experts move in a denoise step of one image, counted on the meta device at the real sizes.

They are held against two grouped products with torch's operations around them. Routing is taken to be even.
"""

import torch
import torch.nn.functional as F

from baton_services.backends.experts import Experts, swiglu
from baton_services.parallel.ranks import Ranks
from tests.benchmarks.common import Row
from tests.support.counting import Counting
from tests.support.real_size import REAL

TOKENS = 2 * (1 + 64 * 64)  # both guidance rows
WIDTH, INNER, COUNT, TOP_K = (REAL[key] for key in ("hidden_size", "moe_intermediate_size", "num_experts", "moe_topk"))
PRODUCTS = ("aten._grouped_mm", "baton.experts_up", "baton.experts_down")


def grouped(experts, x, chosen, weights, total):
    held = len(experts.own)
    local = (chosen - experts.first) % experts.count
    sorted_experts, order = local.flatten().sort()
    ends = torch.searchsorted(sorted_experts, torch.arange(held), right=True, out_int32=True)
    inner = swiglu(F.grouped_mm(x[order // TOP_K], experts.gate_and_up_proj.mT, offs=ends))
    outputs = F.grouped_mm(inner, experts.down_proj.mT, offs=ends)
    inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
    weighted = outputs[inverse_order.view_as(chosen)] * weights[:, :, None]
    return total + weighted.masked_fill((local >= held)[:, :, None], 0).sum(1)


@torch.inference_mode()
def bytes_outside_products(run, ranks):
    with torch.device("meta"):
        experts = Experts(WIDTH, INNER, COUNT, Ranks(0, ranks)).bfloat16()
        x, weights = (torch.empty(TOKENS, width, dtype=torch.bfloat16) for width in (WIDTH, TOP_K))
        chosen = torch.empty(TOKENS, TOP_K, dtype=torch.int64)
        with Counting() as seen:
            run(experts, x, chosen, weights, x)
    moved = sum(operation.read + operation.written for operation in seen.operations if operation.name not in PRODUCTS)
    # Two kernels do not read their arguments exactly once.
    names = [operation.name for operation in seen.operations]
    if "baton.sort_pairs" in names:  # each expert's program passes twice over the choices
        moved += (2 * len(experts.own) - 1) * chosen.nbytes
    if "baton.combine_pairs" in names:  # it skips the pairs of other ranks
        moved -= TOP_K * x.nbytes * (ranks - 1) // ranks
    return moved * REAL["num_hidden_layers"]


def measure():
    before, after = (bytes_outside_products(run, 4) for run in (grouped, Experts.forward))
    detail = f"{after / 1e9:.1f} against {before / 1e9:.1f} GB a step"
    yield Row(
        "Experts' bytes outside their products on 4 ranks, fused / grouped", after / before, detail, at_most=0.333
    )
    alone = bytes_outside_products(Experts.forward, 1)
    yield Row(
        "The same when fused, 4 ranks / 1", after / alone, f"{after / 1e9:.1f} against {alone / 1e9:.1f} GB a step"
    )
