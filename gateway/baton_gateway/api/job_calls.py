"""The jobs' methods of the gRPC service."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from baton.errors import BatonError
from baton.rpc.server import Context, Server, as_status, crashed
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.keys import Tenant
from baton_gateway.jobs.messages import as_message
from baton_gateway.jobs.service import Jobs
from baton_gateway.planning.request import TemplateOptions


class JobCalls:
    _jobs: Jobs
    _endpoints: Endpoints
    server: Server

    @asynccontextmanager
    async def _calling(self, context: Context) -> AsyncIterator[Tenant]:
        """These calls are no requests in the logs and the metrics, since clients poll with them."""
        async with as_status(context):
            try:
                yield self._endpoints.tenant(context.invocation_metadata())
            except BatonError as error:
                self.server.add_retry_hint(error)
                raise
            except Exception:
                if not context.cancelled():
                    raise crashed("of a job") from None

    async def SubmitJob(self, message: pb.SubmitJobRequest, context: Context) -> pb.SubmitJobResponse:
        async with self._calling(context):
            return pb.SubmitJobResponse(job=as_message(await self._jobs.submit(message, context, TemplateOptions())))

    async def GetJob(self, message: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        async with self._calling(context) as tenant:
            return pb.GetJobResponse(job=as_message(await self._jobs.get(tenant, message.id)))

    async def WatchJob(self, message: pb.WatchJobRequest, context: Context) -> None:
        async with self._calling(context) as tenant, aclosing(self._jobs.watch(tenant, message.id)) as events:
            async for event in events:
                if event.WhichOneof("event"):
                    await context.write(pb.WatchJobResponse(event=event))

    async def ListJobs(self, message: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        async with self._calling(context) as tenant:
            found, has_more = await self._jobs.page(tenant, message)
            return pb.ListJobsResponse(jobs=map(as_message, found), has_more=has_more)

    async def CancelJob(self, message: pb.CancelJobRequest, context: Context) -> pb.CancelJobResponse:
        async with self._calling(context) as tenant:
            return pb.CancelJobResponse(job=as_message(await self._jobs.cancel(tenant, message.id)))

    async def DeleteJob(self, message: pb.DeleteJobRequest, context: Context) -> pb.DeleteJobResponse:
        async with self._calling(context) as tenant:
            await self._jobs.delete(tenant, message.id)
            return pb.DeleteJobResponse()
