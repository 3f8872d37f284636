"""/v1/embeddings."""

import asyncio
import base64
from typing import Annotated, Any, ClassVar, Literal, cast

from fastapi import APIRouter, Response
from pydantic import BeforeValidator

from baton.client.events import read_embeddings
from baton.client.requests import build_embed_request
from baton.config.options import EmbedOptions
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.http import bodies
from baton_gateway.api.http.bodies import Body, TextsOrIds, texts_or_ids
from baton_gateway.api.http.exchange import Current, whole
from baton_gateway.api.http.options import Common

router = APIRouter()


class _Embedding(Common):
    NEUTRAL: ClassVar = {"dimensions": []}

    input: Annotated[list[Any], BeforeValidator(texts_or_ids, TextsOrIds)]
    encoding_format: Literal["float", "base64"] = "float"
    pooling: str | None = None
    normalize: bool = True  # OpenAI's vectors have length 1

    def message(self) -> pb.EmbedRequest:
        options = self.request_options() | {"pooling": self.pooling, "normalize": self.normalize}
        return build_embed_request(self.input, cast(EmbedOptions, options))

    def answer(self, response: pb.EmbedResponse, alias: str) -> Response:
        found = read_embeddings(response)
        packed = self.encoding_format == "base64"
        rows = (
            base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist() for row in found.vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": found.usage.prompt_tokens, "total_tokens": found.usage.prompt_tokens}
        return whole({"object": "list", "model": alias, "data": data, "usage": usage})


BODIES: dict[str, type[Body]] = {"/v1/embeddings": _Embedding}


@router.post("/v1/embeddings")
async def embeddings(exchange: Current) -> Response:
    body = await bodies.read(exchange, _Embedding)
    exchange.params = {"inputs": "input"}
    response = await exchange.embed(await asyncio.to_thread(body.message))
    return await asyncio.to_thread(body.answer, response, exchange.find(body.model).alias)
