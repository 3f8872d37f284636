"""A function that can pause in the middle. It has a thread, and the engine thread resumes it and waits for it."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from baton_services.backends.threads import use_one_thread
from baton_services.runtime.device import use

Request = TypeVar("Request")
Pause = Callable[[Request], Any]  # hands the request to the engine thread, and returns its reply

_UNWIND_S = 0.25


class _Cancelled(BaseException):
    """Unwinds the function. It is no `Exception`, so that the function's own handlers let it pass."""


class PausedCall(Generic[Request]):
    def __init__(self, function: Callable[[Pause[Request]], Any], device: torch.device) -> None:
        self.request: Request | None = None  # None while the function runs, and once it has ended
        self.result: Any = None
        self.running_since: float | None = time.monotonic()  # None once `wait` has seen it pause or end
        self._error: BaseException | None = None
        self._closed = False
        self._replies = SimpleQueue[Any]()
        self._stopped = threading.Semaphore(0)  # released whenever the function pauses or ends
        self._thread = threading.Thread(target=self._run, args=(function, device), name="pipeline", daemon=True)
        self._thread.start()

    def resume(self, reply: Any) -> None:
        self.request, self.running_since = None, time.monotonic()
        self._replies.put(reply)

    def wait(self, seconds: float) -> bool:
        """Says whether the function has paused or ended in that time. It raises what the function has raised."""
        if self.running_since is None:
            return True
        if not self._stopped.acquire(timeout=seconds):
            return False
        self.running_since = None
        if self.request is None:
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error
        return True

    def close(self) -> None:
        """Unwinds the function. Nobody waits for its result, so its errors go unheard too."""
        if self._closed:
            return
        self._closed = True
        was_running = self.running_since is not None
        self.resume(_Cancelled)
        if self._thread.is_alive() and was_running:  # it may hang. The exception comes at its next line of Python
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Cancelled)
            )
        self._thread.join(_UNWIND_S)
        self.request = self.result = self._error = None

    def _run(self, function: Callable[[Pause[Request]], Any], device: torch.device) -> None:
        with suppress(_Cancelled):
            try:
                use(device)
                use_one_thread()  # or each paused call would keep a pool of threads
                with torch.inference_mode():
                    self.result = function(self._pause)
            except Exception as error:
                self._error = error
            finally:
                self._stopped.release()

    def _pause(self, request: Request) -> Any:
        if self._closed:
            raise _Cancelled
        self.request = request
        self._stopped.release()
        reply = self._replies.get()
        if reply is _Cancelled:
            raise _Cancelled
        return reply
