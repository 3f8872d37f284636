"""The Python client, sync and async."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack, cast

import grpc

from baton.client.events import Embeddings, Event, EventReader, Model, Result, read_embeddings, read_model
from baton.client.jobs import Job, JobState, first_page, read_job
from baton.client.requests import build_embed_request, build_request, metadata_of
from baton.config.options import EmbedOptions, Options
from baton.errors import BatonError, invalid
from baton.rpc.channels import CHANNEL_OPTIONS, DEFAULT_PORT, bearer, check_secret
from baton.rpc.credentials import client_credentials
from baton.rpc.statuses import from_call
from baton.v1 import gateway_pb2 as pb
from baton.v1.gateway_pb2_grpc import GatewayStub

DEFAULT_TARGET = f"127.0.0.1:{DEFAULT_PORT}"
_RECONNECT_S = 0.5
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

    def _submit(
        self, prompt: str, key: str | None, webhook: str | None, timeout: float | None, options: Options
    ) -> Any:
        asked = pb.SubmitJobRequest(request=build_request(prompt, options), idempotency_key=key, webhook_url=webhook)
        return self._stub.SubmitJob(asked, timeout=timeout, metadata=metadata_of(options) + self._key)

    def _about(self, method: str, job: str | Job, timeout: float | None) -> Any:
        asked = getattr(pb, f"{method}Request")(id=job.id if isinstance(job, Job) else job)
        return getattr(self._stub, method)(asked, timeout=timeout, metadata=self._key)

    @contextmanager
    def _as_baton_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise from_call(error, self._peer) from None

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
        with self._as_baton_errors():
            return read_embeddings(self._embed(inputs, timeout, options))

    def models(self, *, timeout: float | None = None, load: str | None = None) -> list[Model]:
        """With `load`, an alias or "" for the default, it waits until that model is loaded, if it loads on demand."""
        with self._as_baton_errors():
            return [read_model(model) for model in self._list_models(timeout, load).models]

    def submit(
        self,
        prompt: str = "",
        *,
        idempotency_key: str | None = None,
        webhook_url: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Stores the request as a job. With an `idempotency_key`, the same call gives the same job."""
        with self._as_baton_errors():
            return read_job((self._submit(prompt, idempotency_key, webhook_url, timeout, options)).job)

    def job(self, job: str | Job, *, timeout: float | None = None) -> Job:
        with self._as_baton_errors():
            return read_job((self._about("GetJob", job, timeout)).job)

    def jobs(self, *, state: JobState | None = None, timeout: float | None = None) -> Generator[Job]:
        """Yields this key's jobs, the newest first. `timeout` is for each page of them."""
        asked = first_page(state)
        while True:
            with self._as_baton_errors():
                page = self._stub.ListJobs(asked, timeout=timeout, metadata=self._key)
            for job in page.jobs:
                yield read_job(job)
            if not page.has_more:
                return
            asked.after = page.jobs[-1].id

    def watch(self, job: str | Job, *, timeout: float | None = None) -> Generator[Event]:
        """Yields a job's progress and then its `Result`, as `stream` does. Closing the generator leaves the job be."""
        call, reader = self._about("WatchJob", job, timeout), EventReader()
        try:
            with self._as_baton_errors():
                for response in call:
                    yield from reader.read(response.event)
        finally:
            call.cancel()
        reader.check_ended()

    def wait(self, job: str | Job, *, timeout: float | None = None) -> Result:
        """Returns a job's result, or raises its error. It waits out a gateway or a database that is away."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            try:
                left = None if timeout is None else deadline - time.monotonic()
                return cast(Result, list(self.watch(job, timeout=left))[-1])
            except BatonError as error:
                if error.code != grpc.StatusCode.UNAVAILABLE or time.monotonic() + _RECONNECT_S >= deadline:
                    raise
            time.sleep(_RECONNECT_S)

    def cancel(self, job: str | Job, *, timeout: float | None = None) -> Job:
        with self._as_baton_errors():
            return read_job((self._about("CancelJob", job, timeout)).job)

    def delete(self, job: str | Job, *, timeout: float | None = None) -> None:
        with self._as_baton_errors():
            self._about("DeleteJob", job, timeout)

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
        with self._as_baton_errors():
            return read_embeddings(await self._embed(inputs, timeout, options))

    async def models(self, *, timeout: float | None = None, load: str | None = None) -> list[Model]:
        with self._as_baton_errors():
            response = await self._list_models(timeout, load)
        return [read_model(model) for model in response.models]

    async def submit(
        self,
        prompt: str = "",
        *,
        idempotency_key: str | None = None,
        webhook_url: str | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Job:
        with self._as_baton_errors():
            return read_job((await self._submit(prompt, idempotency_key, webhook_url, timeout, options)).job)

    async def job(self, job: str | Job, *, timeout: float | None = None) -> Job:
        with self._as_baton_errors():
            return read_job((await self._about("GetJob", job, timeout)).job)

    async def jobs(self, *, state: JobState | None = None, timeout: float | None = None) -> AsyncGenerator[Job]:
        asked = first_page(state)
        while True:
            with self._as_baton_errors():
                page = await self._stub.ListJobs(asked, timeout=timeout, metadata=self._key)
            for job in page.jobs:
                yield read_job(job)
            if not page.has_more:
                return
            asked.after = page.jobs[-1].id

    async def watch(self, job: str | Job, *, timeout: float | None = None) -> AsyncGenerator[Event]:
        call, reader = self._about("WatchJob", job, timeout), EventReader()
        try:
            with self._as_baton_errors():
                async for response in call:
                    for event in reader.read(response.event):
                        yield event
        finally:
            call.cancel()
        reader.check_ended()

    async def wait(self, job: str | Job, *, timeout: float | None = None) -> Result:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            try:
                left = None if timeout is None else deadline - time.monotonic()
                return cast(Result, [event async for event in self.watch(job, timeout=left)][-1])
            except BatonError as error:
                if error.code != grpc.StatusCode.UNAVAILABLE or time.monotonic() + _RECONNECT_S >= deadline:
                    raise
            await asyncio.sleep(_RECONNECT_S)

    async def cancel(self, job: str | Job, *, timeout: float | None = None) -> Job:
        with self._as_baton_errors():
            return read_job((await self._about("CancelJob", job, timeout)).job)

    async def delete(self, job: str | Job, *, timeout: float | None = None) -> None:
        with self._as_baton_errors():
            await self._about("DeleteJob", job, timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
