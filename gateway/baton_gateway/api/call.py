"""A request that the gateway has admitted."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from baton.fairness.executor import FairExecutor
from baton.rpc.server import Caller
from baton.v1.stage_pb2 import RunRequest, RunResponse
from baton_gateway.api.keys import Tenant
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Failover, Route

TOKENIZERS = FairExecutor(4, "prompts")  # for planning that would stall the event loop


@dataclass(frozen=True)
class Call:
    model: ServedModel
    tenant: Tenant
    caller: Caller
    failover: Failover
    template: TemplateOptions

    def events(self, route: Route, plan: RunRequest) -> aclosing[AsyncGenerator[RunResponse]]:
        """Calls the last stage, which calls the rest. Leaving the block cancels them all."""
        self._sign(plan)
        return aclosing(route.last.peer.run(plan, self.caller))

    def _sign(self, plan: RunRequest) -> None:
        """Tells every stage whose request it is."""
        plan.caller, plan.weight = self.tenant.share
        if plan.HasField("upstream"):
            self._sign(plan.upstream.plan)
