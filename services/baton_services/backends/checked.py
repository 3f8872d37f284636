"""Chooses between a fast back end and the plain one beside it, by running both on this worker's own device."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import structlog
import torch
from torch import Tensor

from baton.errors import summary

log = structlog.get_logger()

T = TypeVar("T")
PLAIN = "plain"
# Of the largest value. They leave room for another order of rounding, and none for a wrong index or a lost term.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Backends:
    """The back ends of one rank."""

    def __init__(self, only_plain: bool = False) -> None:
        self._only_plain = only_plain
        self.running: dict[str, str] = {}  # by job, such as {"experts": "triton"}

    @torch.inference_mode()
    def choose(
        self, job: str, trial: Callable[[T], Tensor], plain: T, fast: Mapping[str, T], dtype: torch.dtype | None = None
    ) -> T:
        """Returns the first of `fast` whose trial agrees with that of `plain`, or else `plain`.

        `dtype` is the narrowest that a trial computes in, if not that of its result. Integers must be equal.
        """
        fast = {} if self._only_plain else fast
        wanted = trial(plain) if fast else torch.empty(0)
        for name, candidate in fast.items():
            try:
                problem = _mismatch(trial(candidate), wanted, dtype or wanted.dtype)
            except Exception as error:  # compilers and drivers raise many kinds
                problem = summary(getattr(error, "inner_exception", error))  # which torch.compile wraps
            if not problem:
                self.running[job] = name
                return candidate
            log.warning("a fast back end failed its check, and is not used", job=job, backend=name, problem=problem)
        self.running[job] = PLAIN
        return plain


def merge_running(by_rank: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Each job's back end. Where the ranks differ, it lists them all, such as "triton/plain"."""
    return {job: "/".join(dict.fromkeys(own.get(job, PLAIN) for own in by_rank)) for job in by_rank[0]}


def _mismatch(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> str:
    """Says how the results differ, or nothing if they agree."""
    if got.shape != wanted.shape:
        return f"its result has the shape {list(got.shape)}, and the plain one {list(wanted.shape)}"
    got, wanted = got.cpu().double(), wanted.cpu().double()
    error, allowed = float((got - wanted).abs().max()), _TOLERANCES.get(dtype, 0) * float(wanted.abs().max())
    if error <= allowed:  # never true of NaN
        return ""
    return f"its result differs from the plain one by {error:.3g}, where {allowed:.3g} is allowed"
