"""cache-dit's masks of the steps that must be computed. Runs alternate: computed, skipped, computed, ..."""

from functools import lru_cache
from itertools import cycle, zip_longest

_POLICIES = ("slow", "medium", "fast", "ultra")
_RUNS = {  # by the least step count that they are for; a digit is a run's length
    16: ("81323222131", "61232323231", "61131415141", "421516171"),
    10: ("412121211", "412112121", "311212131", "211213131"),
    9: ("513", "51111", "41121", "32121"),
    8: ("512", "41111", "31121", "22121"),
}
_SHORT_RUNS = {6: "321", 4: "211"}


@lru_cache(64)
def step_mask(policy: str | None, steps: int) -> tuple[bool, ...]:
    """Empty when there is no mask."""
    if policy is None:
        return ()
    digits = next((runs[_POLICIES.index(policy)] for min_steps, runs in _RUNS.items() if steps >= min_steps), None)
    runs = [int(digit) for digit in digits or _SHORT_RUNS.get(steps, "")]
    if not runs:
        return ()
    runs = _shrink(_grow(runs, steps), steps)
    mask = [index % 2 == 0 for index, length in enumerate(runs) for _ in range(length)]
    return (*mask[:-1], True)


def _grow(base: list[int], steps: int) -> list[int]:
    runs, indexes = base.copy(), cycle(range(len(base)))
    while sum(runs) < steps:
        index = next(indexes)
        runs[index] += 1 if index == len(base) - 1 else max(1, base[index] * steps // 56)
    return runs


def _shrink(runs: list[int], steps: int) -> list[int]:
    computed, skipped = runs[::2], runs[1::2]
    alternating = cycle([skipped, computed])
    while sum(computed) + sum(skipped) > steps:
        shortened = next(alternating)
        shortened[-1] -= 1
        if not shortened[-1]:
            shortened.pop()
    return [length for pair in zip_longest(computed, skipped, fillvalue=0) for length in pair]
