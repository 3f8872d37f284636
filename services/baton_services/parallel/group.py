"""Several ranks on torch.distributed.

A call is a JSON header on the host's group, and then its tensors on the devices' group. The ranks share a status before
each exchange that a failed rank could not take part in, so a failure ends the call and leaves the group in step. Only
one thread of a rank calls any of this.
"""

import json
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NoReturn

import grpc
import structlog
import torch
import torch.distributed as dist
from torch import Tensor

from baton.errors import BatonError
from baton_services.parallel.ranks import CALLABLES, Ranks, T, name_of
from baton_services.runtime.faults import check_device, is_out_of_memory
from baton_services.transfer.tensors import dtype_name

log = structlog.get_logger()

_FIRST_BYTES = 4096  # most headers fit the message that gives their length
_OUT_OF_MEMORY, _FAILED = 1, 2


@dataclass(frozen=True)
class _Split:
    parts: list[Tensor]


@dataclass(frozen=True)
class _PerRank:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Group(Ranks):
    def __init__(self, device: torch.device, host: Any, lost: Callable[[Exception], NoReturn]) -> None:
        """`host` is a gloo group. `lost` ends the process."""
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._device, self._host, self._lost = device, host, lost
        self._numbers = count()
        self._held: Any = weakref.WeakValueDictionary() if self.rank == 0 else {}  # by number
        self._number_of: dict[int, int] = {}  # by id
        self._dropped: deque[int] = deque()  # kept objects that the leader has freed; sent with the next call
        self._all_reduces_left = 0

    def call(self, function: Callable[..., T], *arguments: Any, all_reduces: int = 0) -> T:
        return self._lead(function, arguments, all_reduces=all_reduces)

    def call_and_keep(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._lead(function, arguments, hold=True)

    def call_and_gather(self, dim: int, count: int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        parts = self._lead(function, arguments, join=True)
        copies = max(1, self.size // count)  # with fewer items than ranks, neighbours return the same one
        return torch.cat(parts[::copies], dim)

    def split(self, tensor: Tensor, dim: int) -> Any:
        shares = (self.shard_range(tensor.shape[dim], rank) for rank in range(self.size))
        return _Split(
            [tensor.narrow(dim, own.start, len(own)).to(self._device, copy=True).contiguous() for own in shares]
        )

    def per_rank(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _PerRank(function, arguments)

    def all_reduce(self, part: Tensor) -> Tensor:
        with self._fatal_on_error():
            dist.all_reduce(part)
        self._all_reduces_left -= 1
        return part

    def all_gather(self, function: Callable[[], T]) -> list[T]:
        try:
            own: dict[str, Any] = {"result": function()}
        except BatonError as error:
            own = {"code": error.code.name, "error": f"rank {self.rank}: {error}" if self.rank else str(error)}
        reports = [self._broadcast(own, rank) for rank in range(self.size)]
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
            header = self._broadcast(None, 0)
            for number in header["dropped"]:
                del self._held[number]
            if header["threads"] != torch.get_num_threads():
                torch.set_num_threads(header["threads"])
            try:
                self._execute(header, [])
            except _FailedElsewhere:
                pass
            except Exception:
                log.exception("step failed", rank=self.rank)
                check_device(self._device)

    def _lead(self, function: Callable[..., Any], arguments: tuple[Any, ...], **kind: int) -> Any:
        sent: list[list[Tensor]] = []  # for each tensor, the one that all get or one for each rank
        header = {"call": self._encode(_PerRank(function, arguments), sent), "threads": torch.get_num_threads(), **kind}
        header["tensors"] = [[dtype_name(parts[0].dtype), parts[0].shape, len(parts) > 1] for parts in sent]
        header["dropped"] = [self._dropped.popleft() for _ in range(len(self._dropped))]
        try:
            return self._execute(self._broadcast(header, 0), sent)
        except _FailedElsewhere as failure:
            error_type = torch.OutOfMemoryError if failure.args[0] == _OUT_OF_MEMORY else RuntimeError
            raise error_type("another rank failed; its log has the cause") from None

    def _execute(self, header: dict[str, Any], sent: list[list[Tensor]]) -> Any:
        tensors = self._transfer(header["tensors"], sent)
        with self._failing_together():
            self._all_reduces_left = header.get("all_reduces", 0)
            try:
                result = self._decode(header["call"], tensors)
            finally:
                while self._all_reduces_left:  # the others are waiting for them
                    self.all_reduce(tensors[0])
            parts = [torch.empty_like(result) for _ in range(self.size)] if "join" in header and not self.rank else None
        if "hold" in header:
            self.register(result)
        if "join" in header:
            with self._fatal_on_error():
                dist.gather(result, parts, dst=0)
            return parts
        return result

    def _transfer(self, described: list[Any], sent: list[list[Tensor]]) -> list[Tensor]:
        if not described:
            return []
        with self._failing_together():
            tensors = [parts[0] for parts in sent] or [
                torch.empty(shape, dtype=getattr(torch, dtype), device=self._device) for dtype, shape, _ in described
            ]
        with self._fatal_on_error():
            for index, (tensor, (_, _, split)) in enumerate(zip(tensors, described, strict=True)):
                if split:
                    dist.scatter(tensor, sent[index] if sent else None, src=0)
                else:
                    dist.broadcast(tensor, src=0)
        return tensors

    def _encode(self, value: Any, sent: list[list[Tensor]]) -> Any:
        if id(value) in self._number_of:
            return {"held": self._number_of[id(value)]}
        if isinstance(value, Tensor | _Split):
            sent.append(value.parts if isinstance(value, _Split) else [value.to(self._device).contiguous()])
            return {"tensor": len(sent) - 1}
        if isinstance(value, _PerRank):
            return {"each": name_of(value.function), "arguments": self._encode(value.arguments, sent)}
        if isinstance(value, list | tuple):
            return [self._encode(item, sent) for item in value]
        return {"mapping": value} if isinstance(value, dict) else value

    def _decode(self, value: Any, tensors: list[Tensor]) -> Any:
        match value:
            case list():
                return [self._decode(item, tensors) for item in value]
            case {"held": number}:
                return self._held[number]
            case {"tensor": index}:
                return tensors[index]
            case {"each": name, "arguments": arguments}:
                return CALLABLES[name](*self._decode(arguments, tensors))
            case {"mapping": mapping}:
                return mapping
        return value

    def _broadcast(self, value: Any, source: int) -> Any:
        data = json.dumps(value).encode() if self.rank == source else b""
        wire = bytearray((len(data).to_bytes(8) + data).ljust(_FIRST_BYTES))
        with self._fatal_on_error():
            dist.broadcast(torch.frombuffer(wire, dtype=torch.uint8, count=_FIRST_BYTES), source, self._host)
            if (end := 8 + int.from_bytes(wire[:8])) > _FIRST_BYTES:
                wire = wire.ljust(end)
                dist.broadcast(torch.frombuffer(wire, dtype=torch.uint8, offset=_FIRST_BYTES), source, self._host)
        return json.loads(wire[8:end])

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Either the block succeeds on every rank, or it raises on every rank."""
        status = torch.zeros(1, dtype=torch.uint8)
        try:
            yield
        except Exception as error:
            status.fill_(_OUT_OF_MEMORY if is_out_of_memory(error) else _FAILED)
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
    pass
