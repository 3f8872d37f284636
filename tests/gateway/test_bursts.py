import asyncio
import time

from baton_gateway.api import bursts


def held_for(flood_s):
    """The seconds for which a request waits, when calls go on arriving for `flood_s`."""

    async def flood(burst):
        end = time.monotonic() + flood_s
        while time.monotonic() < end:
            for _ in range(10):
                burst.note_arrival()
            await asyncio.sleep(0)

    async def main():
        burst, started = bursts.Burst("key"), time.monotonic()
        burst.note_arrival()
        flooding = asyncio.create_task(flood(burst))
        await burst.passed()
        flooding.cancel()
        return time.monotonic() - started

    return asyncio.run(main())


def test_requests_are_held_through_a_burst_but_not_through_a_lasting_flood(monkeypatch):
    assert held_for(0.2) >= 0.2
    monkeypatch.setattr(bursts, "_HOLD_TICKS", 8)
    assert held_for(10) < 5
