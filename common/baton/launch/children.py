"""A launcher's side of one service process. `baton.launch.process.LauncherLink` is the other end of its socket."""

import json
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import grpc
import structlog

from baton.config.settings import ServiceSettings
from baton.errors import BatonError, unusable

log = structlog.get_logger()

_STOP_TIMEOUT_S = 5
_FIRST_DELAY_S, _MAX_DELAY_S = 0.5, 30
_STEADY_S = 10  # a process that is killed after running this long resets the restart delay


class Child:
    def __init__(self, command: list[str], settings: ServiceSettings, share: tuple[int, ...] = ()) -> None:
        self.name = " ".join(command)
        self.settings = settings
        self._command, self._share = command, share
        self._delay = 0.0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton", *self._command, "--supervised"],
                stdin=theirs.fileno(),
                stdout=2,  # our own stdout is for results
                pass_fds=self._share,
                start_new_session=True,  # Ctrl-C reaches only the launcher, which stops the rest
            )
        self._started_at = time.monotonic()
        self._listening = False
        self._reports = self._socket.makefile("rb", buffering=0)  # so that `select` sees every report
        self._socket.sendall(self.settings.model_dump_json(exclude_unset=True).encode() + b"\n")

    def fileno(self) -> int:
        return self._socket.fileno()

    def next_report(self) -> dict[str, Any]:
        """Waits for the process's next report. Raises its error when it has failed or exited."""
        report = {}
        with suppress(ConnectionResetError):  # it died before it read its settings
            report = json.loads(self._reports.readline() or "{}")
        if "error" in report:
            raise BatonError(grpc.StatusCode[report["code"]], report["error"])
        if not report:
            raise unusable(f"{self.name} exited with status {self.process.wait()}")
        return report

    def wait_for_address(self) -> str:
        """Waits until the process listens. It keeps that port through restarts, since the gateway has been told it."""
        address: str = self.next_report()["address"]
        self._listening = True
        self.settings = self.settings.model_copy(update={"port": int(address.rpartition(":")[2])})
        return address

    def restart_when_due(self) -> None:
        """Restarts a dead process after a delay, which doubles while it keeps failing.

        It never blocks for the delay, so call it repeatedly while the process is dead.
        """
        now = time.monotonic()
        if self._restart_at is None:
            failed_by_itself = self.process.returncode == 1
            if failed_by_itself or now - self._started_at < _STEADY_S:
                self._delay = min(max(2 * self._delay, _FIRST_DELAY_S), _MAX_DELAY_S)
            else:
                self._delay = _FIRST_DELAY_S
            self._restart_at = now + self._delay
            log.error("worker died", worker=self.name, cause=self._cause_of_death(), restart_in=self._delay)
        elif now >= self._restart_at:
            self._restart_at = None
            self._close()
            self._start()

    def _cause_of_death(self) -> str:
        try:
            while True:
                self.next_report()
        except BatonError as error:
            return str(error)

    def stop(self) -> None:
        """Stops the process at once, without draining it."""
        try:
            # Before it listens it has nothing to save, and the signal would print a traceback.
            if self._listening or select.select([self], [], [], 0)[0]:
                self.process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(_STOP_TIMEOUT_S)
        finally:
            self.process.kill()
            self.process.wait()
            self._close()

    def _close(self) -> None:
        self._reports.close()
        self._socket.close()
