"""Speculative decoding from n-grams: a text that repeats its context is drafted from there, and checked in one pass.

Every token is still picked from its own logits, as in plain decoding. The draft only says whose logits to compute
ahead. So no draft changes the text, and one is made only where its likely hits are worth its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.config.limits import NO_ID

# For each length of a match, how often the token after it is taken to come again, until a text shows otherwise.
_PRIOR_HITS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.6, 8: 0.8}
_HIT_MEMORY = 8  # about so many guesses count for a hit rate
_PRIOR_COST = 0.05  # of a drafted token, as a share of a plain step
_TIME_MEMORY = 8
_COST_FADING = 0.01  # in each plain step. A cost that once stopped all drafts is thus measured again
_MARGIN = 1.5  # a token must promise this multiple of its cost


def _class_of(length: int) -> int:
    return max(known for known in _PRIOR_HITS if known <= length)


@dataclass
class Drafter:
    """Guesses how one row goes on. It scores its guesses whether or not they become drafts."""

    _text: str = ""  # a character for each token, since Python searches strings fast
    _hits: dict[int, float] = field(default_factory=_PRIOR_HITS.copy)
    _guess: Sequence[int] = ()
    _matched: int = 0  # the tokens before the guess that were equal

    def draft(self, ids: list[int], limit: int, min_chance: float) -> list[int]:
        """Up to `limit` tokens, each of which is likelier than `min_chance` to be reached and right."""
        new = ids[len(self._text) :]
        self._score(new)
        self._text += "".join(chr(token - NO_ID) for token in new)
        self._guess, draft, chance = (), list[int](), 1.0
        for length in reversed(_PRIOR_HITS):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                self._guess, self._matched = ids[start + length : start + length + max(1, limit)], length
                break
        for token in self._guess[:limit]:
            chance *= self._hits[_class_of(self._matched + len(draft))]
            if chance < min_chance or token == NO_ID:
                break
            draft.append(token)
        return draft

    def _score(self, new: list[int]) -> None:
        for length, (guessed, token) in enumerate(zip(self._guess, new, strict=False), self._matched):
            own = _class_of(length)
            self._hits[own] += ((guessed == token) - self._hits[own]) / _HIT_MEMORY
            if guessed != token:
                break


class DraftCost:
    """Times the steps that only decode, to learn what a drafted token adds to one on this device."""

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # the seconds of a step with no draft, by its rows
        self._cost = _PRIOR_COST

    def min_chance(self, rows: int) -> float:
        """A hit saves one row one step, and a drafted token slows all the rows."""
        return _MARGIN * self._cost * rows if rows in self._plain else 1

    def note(self, rows: int, drafted: int, seconds: float) -> None:
        plain = self._plain.setdefault(rows, seconds)
        if drafted:
            cost = min(max(0, seconds / plain - 1) / drafted, 1)
            self._cost += (cost - self._cost) / _TIME_MEMORY
        else:
            self._plain[rows] += (min(seconds, 2 * plain) - plain) / _TIME_MEMORY
            self._cost += (min(self._cost, _PRIOR_COST) - self._cost) * _COST_FADING
