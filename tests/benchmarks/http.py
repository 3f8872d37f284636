"""One miniature request through the OpenAI API, against the same over gRPC."""

import base64

from baton import Client
from tests.benchmarks.common import Row, median_seconds, serve_miniature
from tests.support.web import openai_client

PROMPT = "a fox in the snow"


def measure():
    with serve_miniature("--http-port", "0") as served, Client(served.address) as client, openai_client(served) as api:
        for name, mode, task, steps, rounds in (
            ("", "recaption", "recaption", 50, 30),
            (" of 4 steps", "direct", "image", 4, 100),
        ):

            def over_grpc(mode=mode, steps=steps):
                return client.generate(PROMPT, seed=0, steps=steps, mode=mode).images[0].data

            def over_http(task=task, steps=steps):
                extra = {"seed": 0, "num_inference_steps": steps, "bot_task": task}
                return base64.b64decode(api.images.generate(prompt=PROMPT, extra_body=extra).data[0].b64_json)

            assert over_http() == over_grpc()
            http_s, grpc_s = median_seconds(over_http, over_grpc, rounds=rounds)
            detail = f"{http_s * 1e3:.0f} ms against {grpc_s * 1e3:.0f} ms"
            yield Row(
                f"A miniature request{name}, HTTP / gRPC", http_s / grpc_s, detail, at_most=None if name else 1.05
            )
