"""Gives a device to one offloaded component at a time, among a worker's threads and among a launcher's workers.

A component keeps its weights on the device after its turn, until another asks for one. So a lone request's denoiser
is uploaded once for all its steps.

Threads and processes both queue in the same way: whoever waits for the turn holds a gate, so the one who has just had
it cannot take it again first. Between processes the two are locks on bytes of a file, which end with their process.
"""

import fcntl
import threading
import time
from collections.abc import Callable
from typing import Protocol

import torch

_POLL_S = 0.005
# A swap is slow, so a worker keeps the device for a moment between its calls, but not for long while another waits.
_LINGER_S, _SLICE_S = 0.05, 2.0


class Guest(Protocol):
    def arrive(self) -> None: ...

    def leave(self) -> None:
        """Frees what `arrive` took, even if that failed halfway."""


class Turns:
    def __init__(self, device: torch.device, shared_file: int | None = None) -> None:
        """`shared_file` is a descriptor that the other workers have too. Its byte 0 is the memory table's lock."""
        self.on_wait: Callable[[], None] = lambda: None  # a thread that waits for its turn is not stuck
        self._device, self._file = device, shared_file
        self._gate_byte, self._turn_byte = (1 + 2 * (device.index or 0) + place for place in range(2))
        self._gate, self._turn = threading.Lock(), threading.Lock()
        self._thread, self._depth = 0, 0  # of the turn under way
        self._present: Guest | None = None
        self._has_device = threading.Event()
        self._taken_at = self._used_at = 0.0
        if shared_file is not None:
            threading.Thread(target=self._give_up_when_idle, name="turns", daemon=True).start()

    def begin(self, guest: Guest) -> None:
        """Returns once the guest is on the device. Within its own turn, a thread may call this again."""
        if self._thread == threading.get_ident():
            assert self._present is guest, "one offloaded component calls another"
            self._depth += 1
            return
        self._wait_for(lambda: self._gate.acquire(timeout=_POLL_S))
        self._wait_for(lambda: self._turn.acquire(timeout=_POLL_S))
        self._gate.release()
        try:
            self._bring(guest)
        except BaseException:
            self._turn.release()
            raise
        self._thread, self._depth = threading.get_ident(), 1

    def end(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._thread, self._used_at = 0, time.monotonic()
            self._turn.release()

    def clear(self) -> None:
        """Takes the present guest off the device."""
        with self._turn:
            self._send_away()

    def _bring(self, guest: Guest) -> None:
        if self._file is not None:
            if self._has_device.is_set() and time.monotonic() - self._taken_at > _SLICE_S and self._is_wanted():
                self._give_up()
            if not self._has_device.is_set():
                self._take_device()
        if self._present is guest:
            return
        self._send_away()
        self._present = guest
        try:
            guest.arrive()
        except BaseException:
            self._send_away()
            raise

    def _send_away(self) -> None:
        if guest := self._present:
            self._present = None
            guest.leave()

    def _take_device(self) -> None:
        for byte in (self._gate_byte, self._turn_byte):
            while not self._try_lock(byte):
                self.on_wait()
                time.sleep(_POLL_S)
        self._unlock(self._gate_byte)
        self._taken_at = time.monotonic()
        self._has_device.set()

    def _give_up(self) -> None:
        try:
            self._send_away()
        finally:
            self._has_device.clear()
            self._unlock(self._turn_byte)

    def _give_up_when_idle(self) -> None:
        torch.cuda.set_device(self._device)
        while self._has_device.wait():
            time.sleep(_LINGER_S / 2)
            if self._turn.acquire(blocking=False):
                try:
                    if self._has_device.is_set() and time.monotonic() - self._used_at > _LINGER_S and self._is_wanted():
                        self._give_up()
                finally:
                    self._turn.release()

    def _is_wanted(self) -> bool:
        if not self._try_lock(self._gate_byte):
            return True
        self._unlock(self._gate_byte)
        return False

    def _wait_for(self, acquire: Callable[[], bool]) -> None:
        while not acquire():
            self.on_wait()

    def _try_lock(self, byte: int) -> bool:
        assert self._file is not None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        assert self._file is not None
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
