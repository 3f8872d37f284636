"""Builds the FastAPI app from all the routes, and defines those for models and health."""

import time
from functools import cache
from typing import Any, NoReturn

import grpc
from fastapi import FastAPI, Request, Response

from baton.config.settings import GatewaySettings
from baton.errors import BatonError, unavailable
from baton.rpc.server import AuthInterceptor, Server
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.endpoints import Endpoints
from baton_gateway.api.http import (
    chat,
    completions,
    embeddings,
    errors,
    files,
    images,
    jobs,
    openapi,
    playground,
    videos,
)
from baton_gateway.api.http.exchange import Current, whole
from baton_gateway.api.http.middleware import RequestMiddleware
from baton_gateway.jobs.service import Jobs


def create(
    endpoints: Endpoints, service: Jobs, server: Server, auth: AuthInterceptor | None, settings: GatewaySettings
) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},  # `Server` has its own
        exception_handlers={404: _no_route, 405: _no_route},
    )
    app.add_middleware(RequestMiddleware, endpoints, server, auth)
    for routes in (images, chat, completions, embeddings, jobs, videos, files, playground):
        app.include_router(routes.router, include_in_schema=routes is not playground)
    app.state.chat_images, app.state.public_url, app.state.jobs = settings.chat_images, settings.public_url, service
    app.state.access = lambda: {
        "grpc_port": server.port,
        "tls": server.is_secure,
        "wants_key": bool(auth),
        "has_jobs": bool(service.database.url),
    }
    started = int(time.time())
    document = cache(lambda: openapi.describe(app))

    def entry(model: pb.Model) -> dict[str, Any]:
        own: dict[str, Any] = {"ready": model.ready, "tasks": list(model.tasks), "adapters": list(model.adapters)}
        own |= {"controlnets": list(model.controlnets), "features": list(model.features)}
        own |= {"solvers": list(model.solvers), "calibrated": list(model.calibrated)}
        own["options"] = dict(sorted(model.options.items()))
        return {"id": model.alias, "object": "model", "created": started, "owned_by": "baton"} | own

    @app.get("/v1/models")
    async def models(exchange: Current) -> Response:
        return whole(
            {"object": "list", "data": list(map(entry, (await endpoints.list_models(exchange.tenant)).models))}
        )

    @app.get("/v1/models/{alias:path}")  # a hub name has a slash
    async def model(alias: str, exchange: Current) -> Response:
        return whole(entry(endpoints.describe(exchange.tenant, alias))) if alias else await models(exchange)

    @app.get("/openapi.json", include_in_schema=False)
    async def schema() -> Response:
        return whole(document())

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if server.ready:
            return whole({"status": "ok"})
        return errors.response(
            unavailable("the gateway is shutting down" if server.draining else "no model is ready"), {}
        )

    return app


async def _no_route(request: Request, error: Any) -> NoReturn:
    code = grpc.StatusCode.NOT_FOUND if error.status_code == 404 else grpc.StatusCode.UNIMPLEMENTED
    raise BatonError(code, f"this server has no route {request.method} {request.scope['path'][:200]}")
