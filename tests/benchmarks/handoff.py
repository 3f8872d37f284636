"""The hand-off after 500 generated tokens, against computing that prefix again."""

import statistics

import torch

from baton import Client
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, median_seconds, mid_size_folder
from tests.support.in_process import InProcess, prefix_state
from tests.support.processes import running

PROMPT = "a red teapot in a forest"
OPTIONS = {"mode": "recaption", "max_tokens": 500, "temperature": 0, "size": MID_SIZE_PICTURE, "steps": 1}


@torch.inference_mode()
def measure():
    folder = mid_size_folder()
    with (
        running("serve", folder, "--dtype", "float32", "--device", "cpu", "--no-cache") as served,
        Client(served.address) as client,
    ):
        results = [client.generate(PROMPT, **OPTIONS) for _ in range(3)]
    assert all(result.usage.completion_tokens > 500 for result in results)
    handoff_s = statistics.median(result.timings.handoff_s for result in results)

    stack = InProcess(folder)
    work, written = stack.work(PROMPT, **OPTIONS).ar, results[0].token_ids
    head, blanks = work.script[-1].force.ids, [work.blank_id] * 500 + written[500:]
    rows = [*work.prompt.ids, *written, *head], [*work.prompt.unconditional_ids, *blanks, *head]
    [recompute_s] = median_seconds(lambda: prefix_state(stack.dit, *rows), rounds=3)
    detail = f"{handoff_s * 1e3:.0f} ms against {recompute_s * 1e3:.0f} ms"
    yield Row("Hand-off after 500 tokens / recomputing the prefix", handoff_s / recompute_s, detail, at_most=0.2)
