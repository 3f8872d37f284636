"""The Python client, sync and async."""

import os
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any, Self, Unpack, cast

import grpc

from baton.client.events import Embeddings, Event, EventReader, Model, Result, read_embeddings, read_model
from baton.client.requests import build_embed_request, build_request, metadata_of
from baton.config.options import EmbedOptions, Options
from baton.errors import invalid
from baton.rpc.channels import CHANNEL_OPTIONS, DEFAULT_PORT, bearer, check_secret
from baton.rpc.credentials import client_credentials
from baton.rpc.statuses import from_call
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import GatewayStub

DEFAULT_TARGET = f"127.0.0.1:{DEFAULT_PORT}"
Tls = bool | str | os.PathLike[str]


class _Connection:
    _library: Any

    def __init__(self, target: str = DEFAULT_TARGET, *, api_key: str | None = None, tls: Tls = False) -> None:
        """`tls` is True to trust the public certificate authorities, or a PEM file with those to trust instead."""
        try:
            self._key = bearer(check_secret(api_key)) if api_key else ()
        except ValueError as error:
            raise invalid("api_key", str(error)) from None
        self._peer = f"the gateway at {target}"
        if tls:
            self._channel = self._library.secure_channel(
                target, client_credentials(None if tls is True else tls), CHANNEL_OPTIONS
            )
        else:
            self._channel = self._library.insecure_channel(target, CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    def _generate(self, prompt: str, timeout: float | None, options: Options) -> Any:
        headers = metadata_of(options) + self._key
        return self._stub.Generate(build_request(prompt, options), timeout=timeout, metadata=headers)

    def _embed(self, inputs: str | Sequence[str | Sequence[int]], timeout: float | None, options: EmbedOptions) -> Any:
        headers = metadata_of(options) + self._key
        return self._stub.Embed(build_embed_request(inputs, options), timeout=timeout, metadata=headers)

    def _list_models(self, timeout: float | None, load: str | None) -> Any:
        return self._stub.ListModels(pb.ListModelsRequest(load=load), timeout=timeout, metadata=self._key)


class Client(_Connection):
    """A connection to a gateway, which threads may share. Failures raise `BatonError`; timeouts are in seconds."""

    _library = grpc

    def stream(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Generator[Event]:
        """Yields events as they happen, and the `Result` last. Closing the generator cancels the request."""
        call, reader = self._generate(prompt, timeout, options), EventReader()
        try:
            for response in call:
                yield from reader.read(response)
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None
        finally:
            call.cancel()
        reader.check_ended()

    def generate(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        return cast(Result, list(self.stream(prompt, timeout=timeout, **options))[-1])

    def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Each input is text or token ids."""
        try:
            return read_embeddings(self._embed(inputs, timeout, options))
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None

    def models(self, *, timeout: float | None = None, load: str | None = None) -> list[Model]:
        """With `load`, an alias or "" for the default, it waits until that model is loaded, if it loads on demand."""
        try:
            return [read_model(model) for model in self._list_models(timeout, load).models]
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    _library = grpc.aio

    async def stream(
        self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Event]:
        """Yields events as they happen, and the `Result` last. Closing the generator cancels the request."""
        call, reader = self._generate(prompt, timeout, options), EventReader()
        try:
            async for response in call:
                for event in reader.read(response):
                    yield event
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None
        finally:
            call.cancel()
        reader.check_ended()

    async def generate(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        return cast(Result, [event async for event in self.stream(prompt, timeout=timeout, **options)][-1])

    async def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Each input is text or token ids."""
        try:
            return read_embeddings(await self._embed(inputs, timeout, options))
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None

    async def models(self, *, timeout: float | None = None, load: str | None = None) -> list[Model]:
        try:
            response = await self._list_models(timeout, load)
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None
        return [read_model(model) for model in response.models]

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
