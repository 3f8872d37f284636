"""A request that the gateway has admitted."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from baton.rpc.server import Caller
from baton.v1.stage_pb2 import RunRequest, RunResponse
from baton_gateway.api.keys import Tenant
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Failover, Route


@dataclass(frozen=True)
class Call:
    model: ServedModel
    tenant: Tenant
    caller: Caller
    failover: Failover
    template: TemplateOptions

    def events(self, route: Route, plan: RunRequest) -> aclosing[AsyncGenerator[RunResponse]]:
        """Calls the last stage, which calls the rest. Leaving the block cancels them all."""
        return aclosing(route.last.peer.run(plan, self.caller))
