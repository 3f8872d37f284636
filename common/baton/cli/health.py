"""`baton health`."""

from typing import Annotated

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from typer import Option

from baton.client.clients import DEFAULT_TARGET
from baton.errors import unavailable
from baton.rpc.channels import CHANNEL_OPTIONS, LIVENESS
from baton.rpc.statuses import from_call

_TIMEOUT_S = 5


def health(
    target: Annotated[
        str, Option(help="HOST:PORT of a service without TLS, or of its --health-port.")
    ] = DEFAULT_TARGET,
    liveness: Annotated[bool, Option("--liveness", help="Ask only that it is not stuck.")] = False,
) -> None:
    """Exit with 0 when one gateway or worker is ready. It is for a container's health check."""
    question = health_pb2.HealthCheckRequest(service=LIVENESS if liveness else "")
    with grpc.insecure_channel(target, CHANNEL_OPTIONS) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(question, timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            raise from_call(error, target) from None
    if answer.status != answer.SERVING:
        raise unavailable(f"{target} is {'stuck' if liveness else 'not ready'}")
