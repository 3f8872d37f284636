"""What models and stores ask of the ranks. This class is a lone rank, for which each call is a plain one."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

CALLABLES: dict[str, Callable[..., Any]] = {}  # all that a leader can ask for


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def on_all_ranks(function: F) -> F:
    """Lets every rank run it. Its arguments are JSON's values, tensors, held objects, and `split` and `per_rank`."""
    CALLABLES[name_of(function)] = function
    return function


class Ranks:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def shard_range(self, count: int, rank: int | None = None) -> range:
        """A rank's among so many things. Where they are fewer than the ranks, neighbours have the same one."""
        start = (self.rank if rank is None else rank) * count // self.size
        return range(start, start + max(1, count // self.size))

    def call(self, function: Callable[..., T], *arguments: Any, all_reduces: int = 0) -> T:
        """Runs it on every rank, and gives the leader's result. If it fails on any, it raises and all go on.

        The function calls `all_reduce` `all_reduces` times, with tensors like its first argument, which a failure overwrites.
        """
        return function(*arguments)

    def call_and_keep(self, function: Callable[..., T], *arguments: Any) -> T:
        """Every rank keeps its result for as long as the leader keeps its own, which stands for them all."""
        return function(*arguments)

    def call_and_gather(self, dim: int, count: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """The ranks' results, which are their shares of `count` along `dim`, as one tensor."""
        return function(*arguments)

    def split(self, tensor: Tensor, dim: int) -> Any:
        """An argument of which each rank gets its share."""
        return tensor

    def per_rank(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An argument that each rank makes for itself."""
        return function(*arguments)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over the ranks. It overwrites `part`."""
        return part

    def all_gather(self, function: Callable[[], T]) -> list[T]:
        """For start-up, when every rank calls it: all their results, which are JSON's values, or the first error."""
        return [function()]

    def register(self, held: object) -> None:
        """For start-up, when every rank calls it: as if `call_and_keep` had made this."""


ALONE = Ranks()
