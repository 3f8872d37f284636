"""The OpenAPI document. Routes read their bodies themselves, so FastAPI does not know those."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from baton_gateway.api.http import chat, completions, embeddings, images, jobs, videos

_BODIES = images.BODIES | chat.BODIES | completions.BODIES | embeddings.BODIES | jobs.BODIES | videos.BODIES


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title="Baton", version="1", routes=app.routes)
    references, schemas = models_json_schema(
        [(body, "validation") for body in _BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    for path, body in _BODIES.items():
        kinds = ["application/json", "multipart/form-data"] if body.TAKES_FORMS else ["application/json"]
        content = {kind: {"schema": references[body, "validation"]} for kind in kinds}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    if app.state.access()["wants_key"]:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document
