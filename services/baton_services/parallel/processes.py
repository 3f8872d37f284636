"""The processes of one worker: how they start, find each other, and end together."""

import asyncio
import os
import select
import socket
import tempfile
import threading
import time
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from baton.config.settings import Place, WorkerSettings
from baton.errors import BatonError, summary, unavailable
from baton.launch.children import Child
from baton_services.parallel.group import Group
from baton_services.parallel.ranks import ALONE, Ranks, ranks_for

_FOREVER = timedelta(days=3650)  # an idle rank waits for the next call
_HEARTBEAT_INTERVAL_S = 0.25
_HEARTBEAT_TIMEOUT_S = 10
_EXIT_DELAY_S = 0.2  # so that when all ranks fail alike, each reports that error and not the loss of the others


class RankProcesses:
    def __init__(self, settings: WorkerSettings) -> None:
        """Starts the followers, unless they were started from outside. Call it on the event loop."""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # only ever ends with an error
        self.stopping = False  # this rank has been asked to stop
        self.any_rank_stopping = asyncio.Event()
        self._settings = settings
        self._followers: list[Child] = []
        self._rendezvous = settings.place.rendezvous
        if settings.world_size > 1 and not self._rendezvous:
            self._start_followers()

    def _start_followers(self) -> None:
        size, settings = self._settings.world_size, self._settings
        # Loopback, as their sockets have no authentication.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = socket.if_indextoname(1)
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        self._rendezvous = f"file:///dev/fd/{descriptor}"
        for rank in range(1, size):
            place = Place(rank=rank, local_rank=rank, rendezvous=self._rendezvous)
            own = settings.model_copy(update={"place": place, "cores": None})
            self._followers.append(Child(["worker", settings.kind], own, (descriptor,)))
        threading.Thread(target=self._watch_followers, daemon=True).start()

    def connect(self, device: torch.device) -> Ranks:
        """Joins the process group. It blocks until all the ranks have joined."""
        if self._settings.world_size == 1:
            return ALONE
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            self._rendezvous,
            timeout=None if on_gpu else _FOREVER,
            world_size=self._settings.world_size,
            rank=self._settings.place.rank,
            device_id=device if on_gpu else None,
        )
        host = dist.new_group(backend="gloo", timeout=_FOREVER) if on_gpu else None
        timeout = timedelta(seconds=min(_HEARTBEAT_TIMEOUT_S, self._settings.stuck_seconds))
        self._heartbeat_group = dist.new_group(backend="gloo", timeout=timeout)
        return Group(ranks_for(self._settings, self._settings.place.rank), device, host, self._on_rank_lost)

    def start_heartbeat(self) -> None:
        """Starts the heartbeat, so that a rank that dies or hangs ends the others even while they are idle."""
        if self._settings.world_size > 1:
            threading.Thread(target=self._heartbeat_loop, daemon=True).start()

    def _heartbeat_loop(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_S)
            stopping = torch.tensor([int(self.stopping)])
            try:
                dist.all_reduce(stopping, dist.ReduceOp.MAX, self._heartbeat_group)
            except Exception as error:
                self._on_rank_lost(error)
            if stopping:
                self.ended.get_loop().call_soon_threadsafe(self.any_rank_stopping.set)

    def _watch_followers(self) -> None:
        """Ends the worker at a follower's first report, since a follower reports only when it fails."""
        follower = select.select(self._followers, [], [])[0][0]
        try:
            follower.next_report()
        except BatonError as error:
            self._end(BatonError(error.code, f"rank {self._followers.index(follower) + 1}: {error}"))

    def _on_rank_lost(self, cause: Exception) -> NoReturn:
        """Ends the worker, and blocks the calling thread for ever.

        Its requests thus get no error of their own, and the gateway retries them elsewhere.
        """
        self._end(unavailable(f"the {self._settings.kind} worker has lost one of its ranks ({summary(cause)})"))
        while True:
            time.sleep(60)

    def _end(self, error: BatonError) -> None:
        time.sleep(_EXIT_DELAY_S)
        for follower in self._followers:  # one that hangs would keep its device from the next worker
            follower.process.kill()
        self.ended.get_loop().call_soon_threadsafe(
            lambda: None if self.ended.done() else self.ended.set_exception(error)
        )
