"""A request that the gateway has admitted."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from baton.config.settings import GatewaySettings
from baton.fairness.executor import FairExecutor
from baton.fairness.share import Share
from baton.rpc.server import Caller
from baton.v1.stage_pb2 import RunRequest, RunResponse
from baton_gateway.accounts.meters import Charge
from baton_gateway.accounts.usage import UsageRecord
from baton_gateway.api.keys import Tenant
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Failover, Route
from baton_gateway.streaming.journal import Journal

TOKENIZERS = FairExecutor(4, "prompts")  # for planning that would stall the event loop
# Requests with images wait for one of these threads, which bounds the memory of decoded pictures.
DECODERS = FairExecutor(2, "images")


@dataclass
class JobRun:
    """What a request has that runs as a job."""

    key_name: str
    is_charged: bool  # its key's budget paid for it when it was accepted
    journal: Journal
    usage: UsageRecord | None = None  # of its last try


@dataclass(frozen=True)
class Call:
    model: ServedModel
    tenant: Tenant
    caller: Caller
    failover: Failover
    template: TemplateOptions
    settings: GatewaySettings
    usage: UsageRecord
    charge: Charge
    job: JobRun | None = None

    @property
    def share(self) -> Share:
        return self.tenant.job_share if self.job else self.tenant.share

    def events(self, route: Route, plan: RunRequest) -> aclosing[AsyncGenerator[RunResponse]]:
        """Calls the last stage, which calls the rest. Leaving the block cancels them all."""
        self._sign(plan)
        return aclosing(route.last.peer.run(plan, self.caller))

    def _sign(self, plan: RunRequest) -> None:
        """Tells every stage whose request it is."""
        plan.caller, plan.weight = self.share
        if plan.HasField("upstream"):
            self._sign(plan.upstream.plan)
