"""A request that the gateway has admitted."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from baton.server import Caller
from baton.v1.stage_pb2 import RunRequest, RunResponse
from baton_gateway.failover import Failover, Route
from baton_gateway.keys import Tenant
from baton_gateway.request import Framing
from baton_gateway.served_model import ServedModel


@dataclass(frozen=True)
class Call:
    model: ServedModel
    tenant: Tenant
    caller: Caller
    failover: Failover
    framing: Framing = field(default_factory=Framing)

    def events(self, route: Route, plan: RunRequest) -> aclosing[AsyncGenerator[RunResponse]]:
        """Calls the last stage, which calls the rest. Leaving the block cancels them all."""
        return aclosing(route.last.peer.run(plan, self.caller))
