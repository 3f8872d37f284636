"""A function that can pause in the middle. It has a thread, but runs only while the engine thread waits for it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from baton_services.backends.threads import use_one_thread
from baton_services.runtime.device import use

Request = TypeVar("Request")
Pause = Callable[[Request], Any]  # hands the request to the engine thread, and returns its reply


class _Cancelled(BaseException):
    """Unwinds the function. It is no `Exception`, so that the function's own handlers let it pass."""


class PausedCall(Generic[Request]):
    def __init__(self, function: Callable[[Pause[Request]], Any], device: torch.device) -> None:
        """Runs the function up to its first pause. This and `resume` raise what the function raises."""
        self.request: Request | None = None  # None once the function has ended
        self.result: Any = None
        self._error: BaseException | None = None
        self._replies = SimpleQueue[Any]()
        self._stopped = threading.Semaphore(0)  # released whenever the function pauses or ends
        self._thread = threading.Thread(target=self._run, args=(function, device), name="pipeline", daemon=True)
        self._thread.start()
        self._wait()

    def resume(self, reply: Any) -> None:
        """Runs the function up to its next pause, or to its end."""
        self._replies.put(reply)
        self._wait()

    def close(self) -> None:
        """Unwinds the function, if it is paused. Nobody waits for its result, so its errors go unheard too."""
        while self.request is not None:
            with suppress(Exception):
                self.resume(_Cancelled)

    def _wait(self) -> None:
        self._stopped.acquire()
        if self.request is None:
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def _run(self, function: Callable[[Pause[Request]], Any], device: torch.device) -> None:
        try:
            use(device)
            use_one_thread()  # or each paused call would keep a pool of threads
            with torch.inference_mode():
                self.result = function(self._pause)
        except _Cancelled:
            pass
        except Exception as error:
            self._error = error
        finally:
            self.request = None
            self._stopped.release()

    def _pause(self, request: Request) -> Any:
        self.request = request
        self._stopped.release()
        reply = self._replies.get()
        if reply is _Cancelled:
            raise _Cancelled
        return reply
