"""The Python client, sync and async."""

from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Self, Unpack

import grpc

from baton.channels import CHANNEL_OPTIONS
from baton.errors import BatonError
from baton.events import Embeddings, Event, EventReader, Model, Result, read_embeddings, read_model
from baton.requests import EmbedOptions, Options, build_embed_request, build_request, metadata_of
from baton.settings import DEFAULT_PORT
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import GatewayStub

DEFAULT_TARGET = f"127.0.0.1:{DEFAULT_PORT}"


class Client:
    """A connection to a gateway, which threads may share. Failures raise `BatonError`; timeouts are in seconds."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self._peer = f"the gateway at {target}"
        self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    def stream(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Generator[Event]:
        """Yields events as they happen, and the `Result` last. Closing the generator cancels the request."""
        call = self._stub.Generate(build_request(prompt, options), timeout=timeout, metadata=metadata_of(options))
        reader = EventReader()
        try:
            for response in call:
                yield from reader.read(response)
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None
        finally:
            call.cancel()

    def generate(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        return _result(list(self.stream(prompt, timeout=timeout, **options)))

    def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Each input is text or token ids."""
        request = build_embed_request(inputs, options)
        try:
            return read_embeddings(self._stub.Embed(request, timeout=timeout, metadata=metadata_of(options)))
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None

    def models(self, *, timeout: float | None = None) -> list[Model]:
        try:
            return [
                read_model(model) for model in self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout).models
            ]
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self._peer = f"the gateway at {target}"
        self._channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    async def stream(
        self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Event]:
        """Yields events as they happen, and the `Result` last. Closing the generator cancels the request."""
        call = self._stub.Generate(build_request(prompt, options), timeout=timeout, metadata=metadata_of(options))
        reader = EventReader()
        try:
            async for response in call:
                for event in reader.read(response):
                    yield event
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None
        finally:
            call.cancel()

    async def generate(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        return _result([event async for event in self.stream(prompt, timeout=timeout, **options)])

    async def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Each input is text or token ids."""
        request = build_embed_request(inputs, options)
        try:
            return read_embeddings(await self._stub.Embed(request, timeout=timeout, metadata=metadata_of(options)))
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        try:
            response = await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)
        except grpc.RpcError as error:
            raise BatonError.from_call(error, self._peer) from None
        return [read_model(model) for model in response.models]

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _result(events: list[Event]) -> Result:
    if events and isinstance(events[-1], Result):
        return events[-1]
    raise BatonError(grpc.StatusCode.INTERNAL, "the stream ended without a result")
