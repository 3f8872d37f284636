"""API keys: who is calling, and what each may ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import grpc
import structlog
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator

from baton.config.settings import GatewaySettings, Secret, Size
from baton.config.strict import Strict, listed
from baton.config.watching import Watched
from baton.config.yaml_files import read_yaml
from baton.errors import BatonError, invalid, overloaded, unusable
from baton.fairness.share import Share
from baton.rpc.credentials import Headers, bearer_digest, digest
from baton.rpc.server import AuthInterceptor
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import DitWork
from baton_gateway.accounts.meters import Meters
from baton_gateway.api.bursts import Burst
from baton_gateway.database import Database
from baton_gateway.planning.image_files import count_pixels
from baton_gateway.planning.request import Request

_JOB_WEIGHT = 0.001  # of a key's jobs, against its requests


class Budget(Strict):
    images: PositiveInt | None = None
    pixels: PositiveInt | None = None
    tokens: PositiveInt | None = None


class Allowance(Strict):
    """One key's limits. With None, only the server's own limit applies."""

    max_requests: PositiveInt | None = None
    max_request_bytes: Size | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_input_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    max_frames: PositiveInt | None = None
    max_priority: NonNegativeInt | None = None
    max_jobs: PositiveInt = 100_000  # that have not ended
    requests_per_minute: PositiveInt | None = None
    daily_budget: Budget = Budget()
    models: Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1)] | None = None
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1


class _Entry(Allowance):
    key: Secret = Field(repr=False)


class _KeyFile(Strict):
    version: Literal[1]
    keys: Annotated[dict[Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")], _Entry], Field(min_length=1)]

    @field_validator("keys", mode="before")
    @classmethod
    def _each_has_a_key(cls, entries: Any) -> Any:
        """Names an entry with no key by its number, since what stands as its name may be the secret."""
        for number, entry in enumerate(entries.values() if isinstance(entries, dict) else (), 1):
            if not (isinstance(entry, dict) and "key" in entry):
                raise ValueError(f'entry {number} must be NAME: {{key: "SECRET"}}, with a space after each colon')
        return entries


class Tenant:
    """The holder of one key. With no keys, everyone is the tenant with no name."""

    def __init__(self, name: str, allowance: Allowance, database: Database) -> None:
        self.name = name
        self.meters = Meters(database, name)
        self.allow(allowance)
        self.burst = Burst(name)
        self._in_flight = 0
        self._uploads = 0
        self._request_ids: set[str] = set()  # the ids that it gave to requests in flight

    def allow(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self.max_requests, self.max_request_bytes = allowance.max_requests, allowance.max_request_bytes
        self.max_jobs, self.models = allowance.max_jobs, allowance.models
        self.share = Share(self.name, allowance.weight)
        self.job_share = Share(f"{self.name} jobs", _JOB_WEIGHT * allowance.weight)
        self.meters.set_limits(allowance.requests_per_minute, allowance.daily_budget.model_dump(exclude_none=True))

    def may_use(self, alias: str) -> bool:
        return self.models is None or alias in self.models

    def salt(self, own: str) -> str:
        """Prefixes a cache salt with the tenant's name. No name has a NUL, so tenants never share cached state."""
        return f"{self.name}\0{own}" if self.name else own

    @contextmanager
    def admit(self, message: pb.GenerateRequest | pb.EmbedRequest) -> Iterator[None]:
        """Counts a request against this key's limits while the block runs.

        The `request_id` field must be unique among the requests in flight. The header need not be: a mesh gives the
        same one to all the calls that a user's action causes.
        """
        self.check_message(message)
        if (name := message.request_id) in self._request_ids:
            raise BatonError(
                grpc.StatusCode.ALREADY_EXISTS, f"request_id: a request named {name} is in flight", "request_id"
            )
        self.check_room()
        self._in_flight += 1
        if name:
            self._request_ids.add(name)
        try:
            yield
        finally:
            self._in_flight -= 1
            self._request_ids.discard(name)

    def check_message(self, message: pb.GenerateRequest | pb.EmbedRequest) -> None:
        if self.max_request_bytes:
            self._check("request", message.ByteSize(), "bytes", self.max_request_bytes)
        if (highest := self._allowance.max_priority) is not None and message.priority > highest:
            raise invalid("priority", f"is {message.priority}; this key's limit is {highest}")

    @contextmanager
    def upload(self) -> Iterator[None]:
        """Counts an HTTP request against `max_requests` while its body is read, before it can be admitted."""
        self.check_room(self._uploads)
        self._uploads += 1
        try:
            yield
        finally:
            self._uploads -= 1

    def check_room(self, uploads: int = 0) -> None:
        requests = self._in_flight + uploads
        if self.max_requests and requests >= self.max_requests:
            raise overloaded(f"this key has {requests} requests in flight, which is its limit")

    def check_images(self, request: Request) -> None:
        """Checks the input images' pixels against the key's limit, before any is decoded."""
        if limit := self._allowance.max_input_pixels:
            self._check("images", count_pixels(request.files), "pixels", limit)

    def check_prompt(self, field: str, tokens: int) -> None:
        self._check(field, tokens, "tokens", self._allowance.max_prompt_tokens)

    def check_drawing(self, work: DitWork, costly_option: str | None = None) -> None:
        if costly_option and (self._allowance.max_steps or self._allowance.max_pixels or self._allowance.max_frames):
            raise invalid(
                "options", f"{costly_option} could pass this key's limit on steps or pixels, so it may not set it"
            )
        self._check("steps", work.steps, "steps", self._allowance.max_steps)
        each = max(size.width * size.height for size in work.sizes)
        self._check("size", each, "pixels", self._allowance.max_pixels)
        self._check("n", each * work.n, "pixels", self._allowance.max_pixels)
        self._check("frames", work.sizes[0].frames * work.n, "frames", self._allowance.max_frames)

    def _check(self, field: str, amount: int, unit: str, limit: int | None) -> None:
        if limit and amount > limit:
            raise invalid(field, f"makes {amount} {unit}; this key's limit is {limit}")


class Keys:
    def __init__(self, settings: GatewaySettings, database: Database) -> None:
        self._database = database
        self._watched = Watched([settings.api_keys] if settings.api_keys else [], lambda: _read_entries(settings))
        self._entries: dict[str, _Entry] = {}
        self._tenants: dict[bytes | None, Tenant] = {}  # by the key's digest
        self.refresh()
        if not self._entries and (blank := sorted(settings.model_fields_set & {"api_key", "api_keys"})):
            structlog.get_logger().warning(f"{blank[0]} is blank in the stack file, so anyone may call with no key")
        self._anyone = Tenant("", Allowance(), database)
        wanted = "a valid API key, as `authorization: Bearer KEY`"
        self.auth = AuthInterceptor(self._tenants, wanted) if self._entries else None

    def refresh(self) -> None:
        """Takes in a changed key file. A name keeps its tenant, and so its count of requests in flight."""
        if (entries := self._watched.value) is self._entries:
            return
        self._entries = entries
        by_name = {tenant.name: tenant for tenant in self._tenants.values()}
        self._tenants.clear()  # in place, since `auth` holds it
        for name, entry in entries.items():
            tenant = self._tenants[digest(entry.key)] = by_name.get(name) or Tenant(name, entry, self._database)
            tenant.allow(entry)

    def owner(self, key_name: str) -> Tenant:
        """A job that has been accepted runs even if its key has been removed since."""
        known = (tenant for tenant in (self._anyone, *self._tenants.values()) if tenant.name == key_name)
        return next(known, None) or Tenant(key_name, Allowance(), self._database)

    async def settle(self) -> None:
        for tenant in list(self._tenants.values()):
            await tenant.meters.settle()

    def tenant(self, headers: Headers | None) -> Tenant:
        """Returns the tenant of a call that has been authenticated. Its key may have been removed since."""
        if self.auth is None:
            return self._anyone
        if tenant := self._tenants.get(bearer_digest(headers)):
            return tenant
        raise BatonError(grpc.StatusCode.UNAUTHENTICATED, "this API key has just been removed")


def _read_entries(settings: GatewaySettings) -> dict[str, _Entry]:
    entries = dict(read_yaml(Path(settings.api_keys), _KeyFile).keys) if settings.api_keys else {}
    if settings.api_key:
        if "default" in entries:
            raise unusable(f"api_key: has the name default, which {settings.api_keys} gives to another key")
        entries["default"] = _Entry(key=settings.api_key)
    names: dict[str, str] = {}
    for name, entry in entries.items():
        if (first := names.setdefault(entry.key, name)) != name:
            raise unusable(f"api_keys: {first} and {name} have the same key")
    return entries
