"""The Python client, sync and async."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from baton.channels import CHANNEL_OPTIONS
from baton.errors import BatonError, invalid
from baton.events import Event, EventReader, Model, Result, read_model
from baton.limits import MODES
from baton.settings import DEFAULT_PORT
from baton.step_caches import CacheConfig, backend_name
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import GatewayStub

DEFAULT_TARGET = f"127.0.0.1:{DEFAULT_PORT}"
Mode = Literal["direct", "recaption", "think"]


class Options(TypedDict, total=False):
    """The fields of `GenerateRequest`, which gateway.proto describes. None is unset."""

    model: str | None
    system: str | None
    mode: Mode | None
    seed: int | None
    size: str | None
    steps: int | None
    guidance: float | None
    temperature: float | None
    max_tokens: int | None
    messages: Sequence[Mapping[str, str]] | None  # each with a role and a content
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    priority: int | None
    cache_salt: str | None
    n: int | None
    negative_prompt: str | None
    format: str | None
    quality: int | None
    previews: int | None
    cache_backend: str | None
    cache_config: Mapping[str, Any] | CacheConfig | None  # a typed one also names its backend


def build_request(prompt: str, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    fields: dict[str, Any] = {"prompt": prompt, **options}
    if isinstance(config := options.get("cache_config"), CacheConfig):
        if backend_name(named := options.get("cache_backend") or config.backend) != config.backend:
            raise invalid("cache_config", f"is for {config.backend}, and cache_backend is {named}")
        fields |= {"cache_backend": config.backend, "cache_config": config.model_dump(exclude_unset=True)}
    elif isinstance(config, Mapping):
        fields["cache_config"] = dict(config)
    for name, value in fields.items():
        if name not in request.DESCRIPTOR.fields_by_name:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(Options.__annotations__)}")
        if value is None:
            continue
        if name == "mode" and value not in MODES:
            raise invalid(name, f"must be one of {', '.join(MODES)}, got {value!r}")
        if name == "stop" and isinstance(value, str):
            value = [value]
        field: dict[str, Any] = {name: MODES[value] if name == "mode" else value}
        try:
            request.MergeFrom(pb.GenerateRequest(**field))
        except UnicodeError as error:
            raise invalid(name, "is not valid Unicode") from error
        except (TypeError, ValueError) as error:
            raise invalid(name, f"is out of range or of the wrong type: {value!r:.60}") from error
    return request


class Client:
    """A connection to a gateway, which threads may share. Failures raise `BatonError`; timeouts are in seconds."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self._peer = f"the gateway at {target}"
        self._channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        self._stub = GatewayStub(self._channel)

    def stream(self, prompt: str = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Generator[Event]:
        """Yields events as they happen, and the `Result` last. Closing the generator cancels the request."""
        call = self._stub.Generate(build_request(prompt, options), timeout=timeout)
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
        call = self._stub.Generate(build_request(prompt, options), timeout=timeout)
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
