"""The gateway process: its ports, and its watch over the workers."""

import asyncio
from contextlib import suppress

from baton.config.limits import MAX_REQUEST_BYTES
from baton.config.settings import GatewaySettings
from baton.config.stack_changes import StackChanges
from baton.launch.messages import Update, Use
from baton.launch.process import LauncherLink, Report
from baton.rpc import live_credentials
from baton.rpc.server import Context, Server, as_status
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from baton_gateway.accounts.usage import Recorder
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.job_calls import JobCalls
from baton_gateway.api.keys import Keys
from baton_gateway.database import Database
from baton_gateway.jobs.service import Jobs
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.routing.catalogue import Catalogue

_TICK_S = 0.1
_SETTLE_S = 0.5
_LAST_WRITES_S = 2


class Gateway(JobCalls):
    def __init__(self, settings: GatewaySettings, changes: LauncherLink | StackChanges) -> None:
        """Changes to the models come from the launcher or, if there is none, from the stack file."""
        self._settings, self._changes = settings, changes
        self._database = database = Database(settings.jobs, settings.port)
        self._recorder = Recorder(database)
        self._keys = keys = Keys(settings, database)
        self._catalogue = Catalogue(settings)
        self._reported_use = Use()
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        if age := settings.max_connection_age:  # streams go on; the client's next call finds the newer gateways
            options.append(("grpc.max_connection_age_ms", int(age * 1000)))
        tls = live_credentials.serving(settings.tls_cert, settings.tls_key)
        self.server = Server("baton.v1.Gateway", settings, options, tls, keys.auth)
        self._endpoints = Endpoints(settings, self._catalogue, keys, self.server, self._recorder)
        self._jobs = Jobs(settings, database, self._endpoints, self.server)
        add_GatewayServicer_to_server(self, self.server.grpc)
        self._http = None
        if settings.http_port is not None:
            from baton_gateway.api.http import app, listener  # FastAPI is slow to import

            self._http = listener.Listener(
                app.create(self._endpoints, self._jobs, self.server, keys.auth, settings), settings
            )

    async def serve(self, report: Report) -> None:
        try:
            await self._serve(report)
        finally:  # also after SIGINT, so that no usage is lost and other gateways take the jobs at once
            if self._database.url:
                with suppress(TimeoutError):
                    last = asyncio.gather(self._jobs.runner.leave(), self._recorder.flush(), self._keys.settle())
                    await asyncio.wait_for(last, _LAST_WRITES_S)

    async def _keep_accounts(self) -> None:
        while True:
            await asyncio.sleep(_SETTLE_S)
            await self._keys.settle()

    async def _serve(self, report: Report) -> None:
        background = [self._http.start()] if self._http else []
        if self._database.url:
            chores = (self._jobs.runner.run(), self._recorder.run(), self._keep_accounts())
            background += map(asyncio.create_task, chores)
        report(address=await self.server.start())
        first = [entry.current for entry in self._catalogue.entries.values()]
        reported = False
        while True:
            for task in filter(asyncio.Task.done, background):
                task.result()
            self._keys.refresh()
            self._take_changes()
            self._catalogue.tick()
            editions = [entry.current for entry in self._catalogue.entries.values()]
            await self.server.set_ready(any(edition.takes_requests for edition in editions))
            first = [edition for edition in first if not (edition.is_loaded or edition.must_wait)]
            for edition in first:
                if edition.refusal:  # at start-up, a default that does not fit stops the gateway
                    raise edition.refusal
            if not reported and not first and self._launched_are_ready():
                reported = True
                report(ready=True)
            self._report_use(report)
            await asyncio.sleep(_TICK_S)

    def _launched_are_ready(self) -> bool:
        pools = [pool for entry in self._catalogue.entries.values() for pool in entry.current.pools]
        return {replica.address for pool in pools for replica in pool.ready}.issuperset(self._settings.launched)

    def _take_changes(self) -> None:
        if isinstance(self._changes, LauncherLink):
            while not self._changes.messages.empty():
                self._catalogue.follow(Update.model_validate_json(self._changes.messages.get()))
        elif models := self._changes.new_models():
            self._catalogue.follow_file(models)

    def _report_use(self, report: Report) -> None:
        """A launcher reads these only once it has sent an update."""
        if (use := self._catalogue.use()).serial and use != self._reported_use:
            self._reported_use = use
            report(use=use.model_dump(mode="json"))

    async def drain(self) -> None:
        await self.server.drain()
        if self._http:
            self._endpoints.stop()
            await self._http.stop()

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        async with as_status(context):
            await self._endpoints.generate(message, context, TemplateOptions())

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with as_status(context):
            return await self._endpoints.embed(message, context)

    async def ListModels(self, message: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with as_status(context):
            tenant = self._endpoints.tenant(context.invocation_metadata())
            return await self._endpoints.list_models(tenant, message.load if message.HasField("load") else None)
