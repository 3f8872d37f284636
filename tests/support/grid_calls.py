"""Runs calls on a grid of 2 x 2 x 2 gloo ranks, failing each rank in turn, and prints what the leader saw as JSON."""

import json
import os
import sys
from collections import Counter

import structlog
import torch
import torch.distributed as dist

from baton_services.parallel import group
from baton_services.parallel.ranks import Ranks, on_all_ranks

SIZE = 8
PLAN = [("all_to_all", 8), ("all_reduce", 8), ("assemble", 8)]


def fail_if(ranks, failing, place):
    if [ranks.rank, place] == failing:
        raise torch.OutOfMemoryError


@on_all_ranks
def step(x, ranks, failing):
    x = x + ranks.rank
    for place, (kind, _) in enumerate(PLAN):
        fail_if(ranks, failing, place)
        x = getattr(ranks, kind)(x)
    fail_if(ranks, failing, len(PLAN))
    return x


@on_all_ranks
def one_pass(x, ranks, table, failing):
    x = x * table[-1]
    for place in range(2):
        fail_if(ranks, failing, place)
        x = ranks.all_reduce(x)
    return x


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options).flatten().tolist()
    except RuntimeError as error:
        return type(error).__name__


def counting(calls):
    for name in ("broadcast", "all_reduce"):

        def counted(*arguments, name=name, real=getattr(dist, name), **options):  # noqa: B008
            calls[name] += 1
            return real(*arguments, **options)

        setattr(dist, name, counted)


def lead(ranks):
    x, table = torch.arange(8.0).view(2, 4), torch.full((64 * 128,), 3, dtype=torch.int32)
    seen = {"steps": [], "passes": []}
    for reserve in ("reserve", "own buffer"):
        ranks.call(shrink_reserve, ranks, reserve == "own buffer")
        for failing in ([rank, place] for rank in range(SIZE) for place in range(len(PLAN) + 1)):
            pair = [outcome(ranks.call_planned, [PLAN] * 2, step, x, ranks, own) for own in (failing, None)]
            seen["steps"].append(pair)
    seen["off plan"] = outcome(ranks.call_planned, [[*PLAN[:2], ("assemble", 4)]] * 2, step, x, ranks, None)
    ranks.call(shrink_reserve, ranks, False)

    def checked_pass(x, failing):
        result = ranks.call(one_pass, x, ranks, table, failing, all_reduces=2)
        ranks.check_pass()
        return result

    for failing in ([rank, place] for rank in range(2) for place in range(2)):
        seen["passes"].append([outcome(checked_pass, x, own) for own in (failing, None)])
    seen["nan"] = outcome(checked_pass, x * torch.nan, None)
    counting(calls := Counter())
    checked_pass(x, None)
    return seen | {"calls": calls}


@on_all_ranks
def shrink_reserve(ranks, small):
    ranks._reserve = torch.empty(16 if small else 1 << 20, dtype=torch.uint8)


if __name__ == "__main__":
    torch.set_num_threads(1)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory(), processors=[lambda *_: ""])
    rank = next((rank for rank in range(1, SIZE) if not os.fork()), 0)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=SIZE, rank=rank)
    ranks = group.Group(Ranks(rank, SIZE, 2, 2), torch.device("cpu"), None, lambda error: os._exit(1))
    if rank:
        ranks.follow()
    print(json.dumps(lead(ranks)), flush=True)
    os._exit(0)
