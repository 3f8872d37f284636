"""Several ranks on torch.distributed. Only one thread of a rank calls any of this.

A call is one message between the hosts, and then its device tensors. The message lists the collectives that the call
will make. A rank that fails still takes part in the rest of them, with a buffer that it has set aside and filled with
NaN. So a failure ends the call and leaves the group in step.

The ranks then vote on whether any has failed. A pass of the AR stage needs no vote unless the NaN shows in its result.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NoReturn

import grpc
import structlog
import torch
import torch.distributed as dist
from torch import Tensor

from baton.errors import BatonError
from baton_services.parallel.arguments import Encoder, PerRank, Split, decode
from baton_services.parallel.messages import Messages
from baton_services.parallel.ranks import Collective, Ranks, T, on_all_ranks
from baton_services.runtime.faults import check_device, is_out_of_memory
from baton_services.transfer.copies import Download
from baton_services.transfer.tensors import dtype_name

log = structlog.get_logger()

_RESERVE_BYTES = 64 << 20  # a call that needs a larger buffer allocates one, and votes on that first
_ALIGNMENT = 16
_OUT_OF_MEMORY, _FAILED = 1, 2


class Group(Ranks):
    def __init__(self, place: Ranks, device: torch.device, host: Any, lost: Callable[[Exception], NoReturn]) -> None:
        """`host` is a gloo group of all the ranks. `lost` ends the process."""
        super().__init__(place.rank, place.size, place.guidance, place.sequence)
        self._device, self._host, self._lost = device, host, lost
        self._messages = Messages(host)
        grid = torch.arange(self.size).view(self.guidance, self.sequence, self.tensor)
        self._tensor_group = self._join(grid)
        self._sequence_group = self._join(grid.mT)
        self._reserve = torch.empty(_RESERVE_BYTES, dtype=torch.uint8, device=device)
        self._numbers = count()
        self._held: Any = weakref.WeakValueDictionary() if self.rank == 0 else {}  # by number
        self._number_of: dict[int, int] = {}  # by id
        self._dropped: deque[int] = deque()  # kept objects that the leader has freed; sent with the next call
        self._expected: deque[Collective] = deque()  # the rest of the running call's
        self._pass_status = 0  # how this rank's last pass ended
        self._pass_sample: Download | None = None  # a value of that pass's result, until `check_pass`
        self.register(self)

    def _join(self, grid: Tensor) -> Any:
        """Makes a group of each run of ranks along the last axis, and returns this rank's."""
        if grid.shape[-1] in (1, self.size):  # it is not used, or it is the default one
            return None
        return dist.new_subgroups_by_enumeration(grid.flatten(0, 1).tolist())[0]

    def call(self, function: Callable[..., T], *arguments: Any, all_reduces: int = 0, replays: bool = False) -> T:
        if not all_reduces:
            return self._lead(function, arguments)
        like = arguments[0]
        plan = [("all_reduce", like.numel())] * all_reduces if self.tensor > 1 else []
        result = self._lead(function, arguments, [plan] * self.guidance, is_pass=True, replays=replays)
        self._pass_sample = Download(result.flatten()[:1].clone())
        return result

    def check_pass(self) -> None:
        sample, self._pass_sample = self._pass_sample, None
        if sample and sample.wait().isnan():
            self._lead(Group._raise_pass_failure, (self,))

    @on_all_ranks
    def _raise_pass_failure(self) -> None:
        if self._pass_status:
            raise _FailedElsewhere(self._pass_status)

    def call_planned(self, plans: Sequence[Sequence[Collective]], function: Callable[..., T], *arguments: Any) -> T:
        return self._lead(function, arguments, plans)

    def call_and_keep(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._lead(function, arguments, hold=True)

    def call_and_gather(self, dim: int, count: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        parts = self._lead(function, arguments, join=True)
        copies = max(1, self.tensor // count)  # with fewer items than ranks, neighbours return the same one
        return torch.cat(parts[: self.tensor : copies], dim)

    def split(self, tensor: Tensor, dim: int) -> Any:
        shares = (self.shard_range(tensor.shape[dim], rank) for rank in range(self.size))
        return Split(
            [tensor.narrow(dim, own.start, len(own)).to(self._device, copy=True).contiguous() for own in shares]
        )

    def per_rank(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return PerRank(function, arguments)

    def all_reduce(self, part: Tensor) -> Tensor:
        return self._collective("all_reduce", part, part) if self.tensor > 1 else part

    def all_to_all(self, parts: Tensor) -> Tensor:
        parts = parts.contiguous()
        return self._collective("all_to_all", parts, torch.empty_like(parts))

    def assemble(self, part: Tensor) -> Tensor:
        return self._collective("assemble", part, part)

    def replayed(self) -> None:
        self._expected.clear()

    def _collective(self, kind: str, source: Tensor, target: Tensor) -> Tensor:
        if self._expected:
            if tuple(self._expected[0]) != (kind, source.numel()):
                raise RuntimeError(f"the call's plan has {self._expected[0]}, and not {kind} of {source.numel()}")
            self._expected.popleft()
        with self._fatal_on_error():
            if kind == "all_reduce":
                dist.all_reduce(source, group=self._tensor_group)
            elif kind == "all_to_all":
                dist.all_to_all_single(target, source, group=self._sequence_group)
            else:
                dist.reduce(source, 0)
        return target

    def all_gather(self, function: Callable[[], T]) -> list[T]:
        try:
            own: dict[str, Any] = {"result": function()}
        except BatonError as error:
            own = {"code": error.code.name, "error": f"rank {self.rank}: {error}" if self.rank else str(error)}
        with self._fatal_on_error():  # on frames of their own, so that a large report does not slow every call
            reports = [Messages(self._host).broadcast(own, rank)[0] for rank in range(self.size)]
        if failed := next((report for report in reports if "error" in report), None):
            raise BatonError(grpc.StatusCode[failed["code"]], failed["error"])
        return [report["result"] for report in reports]

    def register(self, held: object) -> None:
        number = next(self._numbers)
        self._held[number] = held
        if self.rank == 0:
            self._number_of[id(held)] = number
            weakref.finalize(held, lambda key: self._dropped.append(self._number_of.pop(key)), id(held))

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        while True:
            with self._fatal_on_error():
                header, inline = self._messages.broadcast(None, 0)
            for number in header["dropped"]:
                del self._held[number]
            if header["threads"] != torch.get_num_threads():
                torch.set_num_threads(header["threads"])
            try:
                with suppress(_FailedElsewhere):
                    self._execute(header, inline, [])
            except Exception:
                log.exception("step failed", rank=self.rank)
                check_device(self._device)

    def _lead(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        plans: Sequence[Sequence[Collective]] = (),
        **kind: bool,
    ) -> Any:
        encoder = Encoder(self._device, self._number_of)
        header = {"call": encoder.encode(PerRank(function, arguments)), "threads": torch.get_num_threads(), **kind}
        header["tensors"] = encoder.described
        sizes = [_aligned(parts[0].nbytes) for parts in encoder.tensors]
        header["buffer"] = sum(
            size for size, (*_, way) in zip(sizes, encoder.described, strict=True) if way != "inline"
        )
        if any(plans):
            header["plans"], header["dtype"] = plans, dtype_name(arguments[0].dtype)
            largest = max(numel for plan in plans for _, numel in plan) * arguments[0].itemsize
            header["buffer"] = max(header["buffer"], 2 * largest)  # an all-to-all has a source and a target
        header["dropped"] = [self._dropped.popleft() for _ in range(len(self._dropped))]
        with self._fatal_on_error():
            header, inline = self._messages.broadcast(header, 0, bytes(encoder.inline))
        try:
            return self._execute(header, inline, encoder.tensors)
        except _FailedElsewhere as failure:
            error_type = torch.OutOfMemoryError if failure.args[0] == _OUT_OF_MEMORY else RuntimeError
            raise error_type("another rank failed; its log has the cause") from None

    def _execute(self, header: dict[str, Any], inline: bytearray, sent: list[list[Tensor]]) -> Any:
        buffer = self._reserve
        if header["buffer"] > len(buffer):
            with self._voting():
                buffer = buffer.new_empty(header["buffer"])
        with self._fatal_on_error():
            tensors = self._transfer(header["tensors"], inline, sent, buffer)
        with self._remembering_status() if "is_pass" in header else self._voting():
            with self._keeping_to_plan(header, buffer):
                if self.rank:  # out of the buffer, which the next call overwrites
                    tensors = [tensor.clone() for tensor in tensors]
                result = decode(header["call"], tensors, self._held)
            parts = [torch.empty_like(result) for _ in range(self.size)] if "join" in header and not self.rank else None
        if "hold" in header:
            self.register(result)
        if "join" in header:
            with self._fatal_on_error():
                dist.gather(result, parts, dst=0)
            return parts
        return result

    def _transfer(
        self, described: list[Any], inline: bytearray, sent: list[list[Tensor]], buffer: Tensor
    ) -> list[Tensor]:
        """Returns the call's tensors. A follower's are views of `inline` and of the buffer."""
        tensors = []
        for index, (name, shape, way) in enumerate(described):
            dtype = getattr(torch, name)
            size = math.prod(shape) * dtype.itemsize
            if sent:
                tensor = sent[index][0]
            elif way == "inline":
                data = torch.frombuffer(inline[:size], dtype=dtype) if size else torch.empty(0, dtype=dtype)
                tensor = data.view(shape)
                del inline[:size]
            else:
                tensor, buffer = buffer[:size].view(dtype).view(shape), buffer[_aligned(size) :]
            if way == "scatter":
                dist.scatter(tensor, sent[index] if sent else None, src=0)
            elif way == "broadcast":
                dist.broadcast(tensor, src=0)
            tensors.append(tensor)
        return tensors

    @contextmanager
    def _keeping_to_plan(self, header: dict[str, Any], buffer: Tensor) -> Iterator[None]:
        """Makes the collectives that the block has left out, since the other ranks are waiting for them."""
        self._expected = deque(header["plans"][self.guidance_rank] if "plans" in header else ())
        try:
            yield
            if self._expected:
                raise RuntimeError(f"the call has left out {len(self._expected)} collectives of its plan")
        except Exception as error:
            if self._expected and header.get("replays"):
                self._lost(error)
            raise
        finally:
            while self._expected:
                kind, numel = self._expected[0]
                dtype = getattr(torch, header["dtype"])
                source, target = buffer[: 2 * numel * dtype.itemsize].view(dtype).view(2, numel)
                self._collective(kind, source.fill_(math.nan), target)

    @contextmanager
    def _remembering_status(self) -> Iterator[None]:
        self._pass_status = 0
        try:
            yield
        except Exception as error:
            self._pass_status = _status_of(error)
            raise

    @contextmanager
    def _voting(self) -> Iterator[None]:
        """Either the block succeeds on every rank, or it raises on every rank. No host waits for its device."""
        status = torch.zeros(1, dtype=torch.uint8)
        try:
            yield
        except Exception as error:
            status.fill_(_status_of(error))
            raise
        finally:
            with self._fatal_on_error():
                dist.all_reduce(status, dist.ReduceOp.MAX, self._host)
        if status:
            raise _FailedElsewhere(int(status))

    @contextmanager
    def _fatal_on_error(self) -> Iterator[None]:
        """Ends the process if a collective fails, since the other ranks' state is unknown after that."""
        try:
            yield
        except Exception as error:
            self._lost(error)


class _FailedElsewhere(Exception):
    """Its argument is the worst status among the ranks."""


def _status_of(error: Exception) -> int:
    if isinstance(error, _FailedElsewhere):
        return error.args[0]
    return _OUT_OF_MEMORY if is_out_of_memory(error) else _FAILED


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
