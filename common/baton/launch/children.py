"""A launcher's side of one service process. `baton.launch.process.LauncherLink` is the other end of its socket."""

import json
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc
import structlog

from baton.config.settings import ServiceSettings
from baton.errors import BatonError, unusable

log = structlog.get_logger()

STOP_TIMEOUT_S = 5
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
        self._failure: BatonError | None = None
        self._reports = self._socket.makefile("rb", buffering=0)  # so that `select` sees every report
        self._socket.sendall(self.settings.model_dump_json(exclude_unset=True).encode() + b"\n")

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: dict[str, Any]) -> None:
        with suppress(ConnectionError):  # it has died, which the caller learns from `process`
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def next_report(self) -> dict[str, Any]:
        """Waits for the process's next report. Raises its error when it has failed or exited."""
        report: dict[str, Any] = {}
        with suppress(ConnectionResetError):  # it died with a message unread
            line = self._reports.readline()
            report = json.loads(line) if line.endswith(b"\n") else {}
        if "error" in report:
            raise BatonError(grpc.StatusCode[report["code"]], report["error"])
        if not report:
            raise unusable(f"{self.name} exited with status {self.process.wait()}")
        if "address" in report:  # it keeps that port through restarts, since the gateway has been told it
            self._listening = True
            self.settings = self.settings.model_copy(update={"port": int(report["address"].rpartition(":")[2])})
        return report

    def new_reports(self) -> Iterator[dict[str, Any]]:
        """Yields the reports that have arrived. A failure is kept for `cause_of_death`."""
        try:
            while not self._failure and select.select([self], [], [], 0)[0]:
                yield self.next_report()
        except BatonError as error:
            self._failure = error

    def cause_of_death(self) -> str:
        while not self._failure:
            select.select([self], [], [])
            list(self.new_reports())
        return str(self._failure)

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
            log.error("worker died", worker=self.name, cause=self.cause_of_death(), restart_in=self._delay)
        elif now >= self._restart_at:
            self._restart_at = None
            self._close()
            self._start()

    @property
    def stop_signal(self) -> signal.Signals:
        """Before it listens it has nothing to save, and SIGINT would print a traceback."""
        return signal.SIGINT if self._listening or select.select([self], [], [], 0)[0] else signal.SIGKILL

    def stop(self) -> None:
        """Stops the process at once, without draining it."""
        try:
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_TIMEOUT_S)
        finally:
            self.process.kill()
            self.process.wait()
            self._close()

    def _close(self) -> None:
        self._reports.close()
        self._socket.close()
