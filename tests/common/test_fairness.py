import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from baton.errors import BatonError
from baton.fairness.executor import FairExecutor
from baton.fairness.places import Places
from baton.fairness.share import ANYONE, Share


def fill(stack, places, share, capacity):
    """Takes places until it is refused, and returns how many."""
    before = places.taken
    with suppress(BatonError):
        while True:
            stack.enter_context(places.take(share, capacity, "full"))
    return places.taken - before


def test_a_full_queue_takes_other_keys_up_to_their_shares_and_stays_bounded():
    places = Places()
    with ExitStack() as stack:
        assert fill(stack, places, ANYONE, 60) == 60
    shares = [Share("a"), Share("b"), Share("c", 2), Share("a"), Share("d"), Share("e")]
    with ExitStack() as stack:
        assert [fill(stack, places, share, 60) for share in shares] == [60, 30, 30, 0, 1, 1]
    assert places.taken == 0


@pytest.mark.parametrize("seed", range(5))
def test_keys_that_all_keep_asking_end_up_with_their_shares_of_the_places(seed):
    choose, places, held = random.Random(seed), Places(), []
    greedy, polite = Share("greedy"), Share("polite", 3)
    for _ in range(600):
        for share in (greedy, polite):
            while places.has_room(share, 40):
                held.append((share, stack := ExitStack()))
                stack.enter_context(places.take(share, 40, "full"))
        held.pop(choose.randrange(len(held)))[1].close()
    counts = Counter(share for share, _ in held)
    assert counts[polite] >= 29
    assert 9 <= counts[greedy] <= 12


def test_a_thread_serves_another_key_before_the_rest_of_a_flood():
    executor, order, go = FairExecutor(1, "test"), [], threading.Event()

    def work(name):
        go.wait()
        time.sleep(0.001)
        order.append(name)
        return 1 / len(name)

    async def main():
        names = ["a"] * 9 + ["b", "", "c"]
        calls = [asyncio.create_task(executor.run(Share(name), partial(work, name))) for name in names]
        await asyncio.sleep(0)
        calls.pop().cancel()
        await asyncio.sleep(0.01)
        go.set()
        return await asyncio.gather(*calls, return_exceptions=True)

    *results, failure = asyncio.run(main())
    assert (results, type(failure)) == ([1] * 10, ZeroDivisionError)
    assert order == ["a", "b", ""] + ["a"] * 8
