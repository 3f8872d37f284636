"""What models and stores ask of a worker's ranks. `Ranks` itself is a single rank, which just calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from baton.config.settings import EngineSettings

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Collective = tuple[str, int]  # the name of a method of `Ranks`, and the number of values in its argument

CALLABLES: dict[str, Callable[..., Any]] = {}  # the functions that the leader may run on other ranks


def name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def on_all_ranks(function: F) -> F:
    """Registers a function that the leader may run on every rank.

    Its arguments may be JSON values, tensors, results of `call_and_keep`, and arguments made by `split` and `per_rank`.
    A tensor arrives on the host if it was there, and else on the rank's device.
    """
    CALLABLES[name_of(function)] = function
    return function


class Ranks:
    """The ranks form a grid [guidance, sequence, tensor], so those that share a copy of the weights are neighbours."""

    def __init__(self, rank: int = 0, size: int = 1, guidance: int = 1, sequence: int = 1) -> None:
        self.rank, self.size = rank, size
        self.guidance, self.sequence, self.tensor = guidance, sequence, size // (guidance * sequence)
        self.guidance_rank, self.sequence_rank = divmod(rank // self.tensor, sequence)
        self.tensor_rank = rank % self.tensor

    def rows_of(self, count: int, guidance_rank: int | None = None) -> range:
        """The rows of a denoise pass that a guidance rank runs. A lone row goes to the first."""
        index = self.guidance_rank if guidance_rank is None else guidance_rank
        share = -(-count // self.guidance)
        return range(count)[index * share : (index + 1) * share]

    def shard_range(self, count: int, rank: int | None = None) -> range:
        """The indexes that a tensor rank owns among `count` items.

        With fewer items than ranks, neighbours own the same one.
        """
        start = (self.rank if rank is None else rank) % self.tensor * count // self.tensor
        return range(start, start + max(1, count // self.tensor))

    def call(self, function: Callable[..., T], *arguments: Any, all_reduces: int = 0, replays: bool = False) -> T:
        """Runs the function on every rank, and returns the leader's result. A failure on any rank raises here.

        The ranks stay usable after a failure. For that, a pass must say in `all_reduces` how often it calls
        `all_reduce`, with tensors like its first argument. Every value of its result must depend on the last sum.
        Another rank's failure in a pass is raised later, by `check_pass`.

        If the function `replays` a CUDA graph, a failure before that ends the worker: NCCL does not let some ranks make
        a collective from a graph and others outside it.
        """
        return function(*arguments)

    def check_pass(self) -> None:
        """Raises if another rank has failed in the last pass. Call it before the pass's results are kept.

        It waits for the pass, so it is free once the host has had to wait for the tokens.
        """

    def call_planned(self, plans: Sequence[Sequence[Collective]], function: Callable[..., T], *arguments: Any) -> T:
        """Like `call`, for any collectives in the dtype of the first argument. Each guidance rank has its own list."""
        return function(*arguments)

    def call_and_keep(self, function: Callable[..., T], *arguments: Any) -> T:
        """Like `call`, but each rank keeps its result for as long as the leader keeps its own.

        As an argument of a later call, the leader's result stands for each rank's own.
        """
        return function(*arguments)

    def call_and_gather(self, dim: int, count: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Like `call`, but concatenates the ranks' results, which are their shards of `count` items along `dim`."""
        return function(*arguments)

    def split(self, tensor: Tensor, dim: int) -> Any:
        """Makes an argument for `call`, of which each rank gets its shard along `dim`."""
        return tensor

    def per_rank(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Makes an argument for `call`, which each rank computes by calling the function."""
        return function(*arguments)

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over the tensor ranks. It overwrites `part`."""
        return part

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Sends parts[i] to sequence rank i, and returns what each has sent to this one."""
        return parts

    def assemble(self, part: Tensor) -> Tensor:
        """On the leader, the sum over all the ranks, which have zeros outside their shares. It overwrites `part`."""
        return part

    def replayed(self) -> None:
        """Says that a CUDA graph has made all of the running call's collectives."""

    def all_gather(self, function: Callable[[], T]) -> list[T]:
        """Returns every rank's result, a JSON value, or raises the first error. Every rank calls it, at start-up."""
        return [function()]

    def register(self, held: object) -> None:
        """Treats the object as a result of `call_and_keep`. Every rank calls it, at start-up."""


ALONE = Ranks()


def ranks_for(settings: EngineSettings, rank: int) -> Ranks:
    """A rank's place among the others, with no connection to them."""
    return Ranks(rank, settings.world_size, settings.guidance_parallel, settings.sequence_parallel)
