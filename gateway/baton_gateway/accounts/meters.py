"""A key's limits in time: its requests in a minute, and its budget for a day.

The count is in the database, so it holds for all the gateways. Each takes a hundredth of the limit at a time, and so
most requests need no query. The limit is never passed, and each other gateway may leave that hundredth unused.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime

import grpc
import sqlalchemy as sa

from baton.database.engines import insert_new
from baton.database.schema import counters
from baton.errors import BatonError, invalid
from baton_gateway.database import Database, DatabaseAway

_MINUTE_S, _DAY_S = 60, 86_400
_LEASES = 100
_RECHECK_S = 1  # a refusal is repeated with no query for so long. After that, another gateway may have given some back


class Meter:
    """One limit of one key. A minute starts with its first request, and a day at midnight UTC."""

    def __init__(self, database: Database, key_name: str, unit: str, limit: int, is_daily: bool) -> None:
        self.limit = limit
        self._database, self._unit, self._is_daily = database, unit, is_daily
        self._name = f"{key_name} {unit} a {'day' if is_daily else 'minute'}"
        self._balance = 0  # taken from the count and not used yet. Below 0 it is a debt
        self._ends_at = 0.0
        self._refused = 0.0, 0  # until when, and from which amount on
        self._leasing = asyncio.Lock()

    async def take(self, amount: int, field: str) -> None:
        if amount > self.limit:
            raise invalid(field, f"makes {amount} {self._unit}; this key's limit for a whole day is {self.limit}")
        if not self._covers(amount):
            async with self._leasing:
                if not self._covers(amount):
                    await self._lease(amount)
        self._balance -= amount

    def add(self, amount: int) -> None:
        """Counts what was used beyond `take`. A negative amount gives some back."""
        self._balance -= amount
        self._refused = 0.0, 0

    async def settle(self) -> None:
        """Puts a debt, or a balance of more than a lease, into the count."""
        if (self._balance < 0 or self._balance > self.limit // _LEASES) and time.time() < self._ends_at:
            async with self._leasing:
                amount, self._balance = -self._balance, 0
                try:
                    await self._database.run(_add, self._name, amount, self._ends_at)
                except DatabaseAway:
                    self._balance -= max(0, amount)  # a debt stays

    def _covers(self, amount: int) -> bool:
        if time.time() >= self._ends_at:
            self._balance = 0
        return self._balance >= amount

    async def _lease(self, amount: int) -> None:
        self._database.check_exists("this key's limits")
        now, (refused_until, refused_amount) = time.time(), self._refused
        if now >= min(refused_until, self._ends_at) or amount < refused_amount:
            new_end = (now // _DAY_S + 1) * _DAY_S if self._is_daily else now + _MINUTE_S
            least = amount - self._balance
            most = max(least, self.limit // _LEASES)
            granted, self._ends_at = await self._database.run(_lease, self._name, self.limit, least, most, new_end)
            self._balance += granted
            if granted:
                return
            self._refused = now + _RECHECK_S, amount
        raise self._refusal()

    def _refusal(self) -> BatonError:
        seconds = max(1, math.ceil(self._ends_at - time.time()))
        when = datetime.fromtimestamp(math.ceil(self._ends_at), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        limit = f"daily budget of {self.limit} {self._unit}" if self._is_daily else f"{self.limit} requests a minute"
        problem = f"this request would pass the key's {limit}; try again in {seconds} s, at {when}"
        field = "daily_budget" if self._is_daily else "requests_per_minute"
        return BatonError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem, field, retry_after=seconds)


def _lease(
    connection: sa.Connection, name: str, limit: int, least: int, most: int, new_end: float
) -> tuple[int, float]:
    """Returns what it has taken, which is nothing if less than `least` is left, and the window's end."""
    connection.execute(insert_new(connection, counters).values(name=name, used=0, ends_at=0))
    own, is_over = counters.update().where(counters.c.name == name), counters.c.ends_at <= time.time()
    renewed = own.values(
        used=sa.case((is_over, 0), else_=counters.c.used), ends_at=sa.case((is_over, new_end), else_=counters.c.ends_at)
    )
    used, ends_at = connection.execute(renewed.returning(counters.c.used, counters.c.ends_at)).one()  # it locks the row
    granted = min(most, limit - used) if limit - used >= least else 0
    connection.execute(own.values(used=used + granted))
    return granted, ends_at


def _add(connection: sa.Connection, name: str, amount: int, ends_at: float) -> None:
    in_window = counters.update().where(counters.c.name == name, counters.c.ends_at == ends_at)
    connection.execute(in_window.values(used=counters.c.used + amount))


class Meters:
    """All of one key's."""

    def __init__(self, database: Database, key_name: str) -> None:
        self._database, self._key_name = database, key_name
        self._rate: Meter | None = None
        self._budget: dict[str, Meter] = {}

    def set_limits(self, requests_per_minute: int | None, budget: Mapping[str, int]) -> None:
        def meter(old: Meter | None, unit: str, limit: int) -> Meter:
            own = old or Meter(self._database, self._key_name, unit, limit, is_daily=unit != "requests")
            own.limit = limit
            return own

        self._rate = meter(self._rate, "requests", requests_per_minute) if requests_per_minute else None
        self._budget = {unit: meter(self._budget.get(unit), unit, limit) for unit, limit in budget.items()}

    async def count_request(self) -> None:
        if self._rate:
            await self._rate.take(1, "request")

    def new_charge(self) -> "Charge":
        return Charge(self._budget)

    async def settle(self) -> None:
        for meter in self._budget.values():
            await meter.settle()


class Charge:
    """What one request has taken of its key's budget before it ran."""

    def __init__(self, meters: Mapping[str, Meter]) -> None:
        self._meters = meters
        self.taken: dict[str, int] = {}

    async def take(self, amounts: Mapping[str, int]) -> None:
        for unit, meter in self._meters.items():
            if amount := amounts.get(unit):
                await meter.take(amount, "request")
                self.taken[unit] = amount

    def correct(self, used: Mapping[str, int]) -> None:
        """Makes the budget count what the request has really used."""
        for unit, meter in self._meters.items():
            if difference := used.get(unit, 0) - self.taken.pop(unit, 0):
                meter.add(difference)
