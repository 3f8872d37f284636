"""Seeded properties of the queue's order, in a model of a stage whose every row takes a second."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from baton.fairness.share import ANYONE, Share
from baton_services.runtime.fair_queue import FairQueue, heavier_keys, size_class

SEEDS = range(25)
BATCH = 8


@dataclass(eq=False)
class Work:
    share: Share
    left: int
    priority: int = 0
    width: int = 1

    def __post_init__(self):
        self.lane = size_class(self.left * self.width)


class Stage:
    def __init__(self, jobs, max_batch=BATCH):
        self.jobs, self.max_batch = list(jobs), max_batch
        self.queue, self.served, self.finished = FairQueue(), Counter(), []

    @property
    def now(self):
        return self.served.total()

    def step(self):
        ordered = self.queue.order(sorted(self.jobs, key=lambda job: -job.priority))
        assert Counter(ordered) == Counter(self.jobs)
        sitting_out, room, batch = heavier_keys(ordered), self.max_batch, {}
        for job in ordered:
            if job.share not in sitting_out and job.width <= room:
                batch[job] = job.width
                room -= job.width
        self.queue.charge(batch, sum(batch.values()))
        for job, rows in batch.items():
            self.served[job.share] += rows
            job.left -= 1
            if not job.left:
                self.jobs.remove(job)
                self.finished.append(job)
        return sum(batch.values())

    def time_for(self, job):
        self.jobs.append(job)
        started = self.now
        while job.left:
            self.step()
        return self.now - started


def flood(choose, share):
    """At least two rows, at any priorities, in many lanes."""
    count, width = choose.choice([(2, 4), (1, 8), (2, 1), (100, 1), (40, 2)])
    return [Work(share, choose.choice([500, 3000, 10**5]), choose.choice([0, 1000]), width) for _ in range(count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_beside_any_flood_a_request_takes_twice_its_time_and_one_pass_at_most(seed):
    choose = random.Random(seed)
    stage = Stage(flood(choose, Share("flood")))
    for _ in range(3):
        for _ in range(choose.randint(1, 40)):
            stage.step()
        steps = choose.randint(1, 60)
        assert stage.time_for(Work(Share("other"), steps, -1000)) <= 2 * steps + BATCH


@pytest.mark.parametrize("seed", SEEDS)
def test_busy_keys_get_time_in_proportion_to_their_weights(seed):
    choose = random.Random(seed)
    shares = [Share(str(number), choose.choice([0.5, 1, 4])) for number in range(choose.randint(2, 5))]
    stage = Stage(
        Work(share, 10**6 * choose.randint(1, 50), choose.randint(-5, 5))
        for share in shares
        for _ in range(choose.randint(BATCH, 30))
    )
    for _ in range(150):
        assert stage.step() == BATCH
    weighted = [stage.served[share] / share.weight for share in shares]
    assert max(weighted) - min(weighted) <= BATCH / min(share.weight for share in shares)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_key_gains_nothing_by_coming_and_going_or_by_varying_its_sizes(seed):
    choose, steady, restless = random.Random(seed), Share("steady"), Share("restless")
    stage = Stage([Work(steady, 10**6)], max_batch=1)
    for number in range(200):
        stage.jobs[1:] = [Work(restless, 2)] if choose.random() < 0.9 else []
        for job in stage.jobs[1:]:
            job.lane = number
        stage.step()
    assert stage.served[restless] <= stage.served[steady] + 1


def test_a_key_is_not_punished_later_for_using_spare_room():
    one, other = Share("one"), Share("other")
    stage = Stage([Work(one, 10**6, width=3), Work(other, 10**6, width=2)])
    assert {stage.step() for _ in range(500)} == {5}
    stage.jobs += [Work(other, 10**6) for _ in range(30)]
    before = stage.served[one]
    for _ in range(4):
        stage.step()
    assert stage.served[one] > before


@pytest.mark.parametrize("seed", SEEDS)
def test_one_keys_equal_requests_end_by_priority_and_arrival_in_full_passes(seed):
    choose = random.Random(seed)
    stage = Stage(jobs := [Work(ANYONE, 5, choose.randrange(3)) for _ in range(5 * BATCH)])
    assert [stage.step() for _ in range(25)] == [BATCH] * 25
    assert stage.finished == sorted(jobs, key=lambda job: -job.priority)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_keys_short_and_long_requests_do_not_starve_each_other(seed):
    choose = random.Random(seed)
    stage = Stage(Work(ANYONE, 1000, width=BATCH) for _ in range(choose.randint(1, 30)))
    stage.step()
    steps = choose.randint(1, 20)
    assert stage.time_for(Work(ANYONE, steps)) <= 2 * steps + BATCH
    stage = Stage(Work(ANYONE, 2) for _ in range(400))
    stage.step()
    assert stage.time_for(Work(ANYONE, 30 + steps, width=BATCH)) <= BATCH * (2 * (30 + steps) + 1)
