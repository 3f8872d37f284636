"""What the journal costs a mid-size request. A gateway with no retries asks for none."""

from contextlib import ExitStack

from baton import Client
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, median_seconds, mid_size_folder
from tests.support.processes import running, wait_for_replicas

REQUEST = {"size": MID_SIZE_PICTURE, "guidance": 5, "steps": 4, "seed": 0, "mode": "direct"}


def measure():
    folder = mid_size_folder()
    with running("serve", folder, "--dtype=float32", "--device=cpu") as served, ExitStack() as stack:
        workers = [f"--worker={own.stage}={own.address}" for own in Client(served.address).models()[0].replicas]
        gateways = [stack.enter_context(running("gateway", folder, *workers, f"--retries={count}")) for count in (3, 0)]
        clients = [Client(own.address) for own in gateways]
        for client in clients:
            wait_for_replicas(client, 2)
        on, off = median_seconds(*(lambda own=own: own.generate("a teapot", **REQUEST) for own in clients), rounds=7)
    yield Row("A mid-size request, resumable / not", on / off, f"{on:.2f} s against {off:.2f} s", at_most=1.02)
