"""One served miniature request against the same work in one process."""

import torch

from baton import Client
from baton.config.checkpoint import MINIATURE
from baton_services.stages.dit.pictures import encode
from tests.benchmarks.common import Row, median_seconds, serve_miniature
from tests.support.in_process import InProcess

PROMPT, OPTIONS = "a fox in the snow", {"mode": "recaption", "steps": 50, "seed": 0}


def measure():
    stack, every_thread = InProcess(MINIATURE), torch.get_num_threads()

    def in_process(threads):
        torch.set_num_threads(threads)
        work = stack.work(PROMPT, **OPTIONS)
        written = stack.write(work)
        caption = "".join(run.text for token in written.token_ids for run in work.text.add(token))
        return caption, encode(stack.draw(stack.dit_job(work, written)), "png", 0)

    with (
        serve_miniature() as served,
        Client(served.address) as client,
    ):
        assert client.generate(PROMPT, **OPTIONS).text == in_process(1)[0]
        served_s, *alone = median_seconds(
            lambda: client.generate(PROMPT, **OPTIONS),
            lambda: in_process(every_thread),
            lambda: in_process(1),
            rounds=20,
        )
    torch.set_num_threads(every_thread)
    detail = (
        f"{served_s * 1e3:.0f} ms against {alone[0] * 1e3:.0f} ms on all threads and {alone[1] * 1e3:.0f} ms on one"
    )
    yield Row("Served miniature request / the faster in-process run", served_s / min(alone), detail, at_most=1.1)
