"""Lets a burst's refusals go out first, and with little work."""

import asyncio
from contextvars import Context

import structlog

log = structlog.get_logger()

_TICK_S = 0.025
_BURST_CALLS = 8  # in one tick
_BURST_REFUSALS = 2  # or this many, since a slow machine reads fewer calls in a tick
_CALM_TICKS = 6  # a burst has ended after these. A shorter gap may be a pause of either process
_HOLD_TICKS = 120  # after these nothing is held, or a lasting flood would leave the workers idle


class Burst:
    """Watches the rate of one key's calls.

    Planning a request costs as much as many refusals, and the calls are read in order. So unless they are held back,
    requests that can only queue at a worker would delay every refusal behind them.
    """

    def __init__(self, key_name: str) -> None:
        self.is_on = False
        self.refused = 0  # in this burst, with no line of their own in the log
        self._key_name = key_name
        self._calls = 0  # in this tick
        self._refusals = 0  # in this tick
        self._ticks = 0
        self._ticks_left = 0
        self._calm = asyncio.Event()

    def note_arrival(self) -> None:
        if not self._ticks_left:
            self._ticks = 0
            self._ticks_left = 1
            self._calm.clear()
            self._start_tick()
        self._calls += 1
        if self._calls >= _BURST_CALLS:
            self._prolong()

    def note_refusal(self) -> None:
        self._refusals += 1
        if self._refusals >= _BURST_REFUSALS:
            self._prolong()

    async def passed(self) -> None:
        """With no burst it waits for the end of the tick, since one cannot be seen while requests are planned."""
        await self._calm.wait()

    def _prolong(self) -> None:
        self.is_on = True
        self._ticks_left = 1 + _CALM_TICKS

    def _start_tick(self) -> None:
        self._calls = self._refusals = 0
        # With an empty context, the log line does not take the id of the request that came first.
        asyncio.get_running_loop().call_later(_TICK_S, self._end_tick, context=Context())

    def _end_tick(self) -> None:
        self._ticks += 1
        self._ticks_left -= 1
        if self._ticks == _HOLD_TICKS:
            self._calm.set()
        if self._ticks_left:
            self._start_tick()
            return
        if self.refused:
            log.warning("burst refused", key_name=self._key_name, requests=self.refused)
        self.is_on = False
        self.refused = 0
        self._calm.set()
