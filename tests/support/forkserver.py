"""Starts Baton's processes as forks of one that has done its imports, which take 3 to 12 seconds otherwise.

The server forks twice and the middle process exits, so the new process becomes the caller's own child (Linux only).
A forked launcher forks its gateway and workers in turn, and a rank 0 its followers. All else is as in a fresh process:
the entry point, the arguments, the environment, the descriptors, the signals and the exit status.
"""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from types import SimpleNamespace

import psutil
import setproctitle

_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES = 1 << 17
# Other variables may act on an import.
_READ_AT_RUN_TIME = ("BATON_", "GLOO_", "OTEL_", "XDG_", "PYTEST_", "no_proxy", "ONEDNN_", "LRU_CACHE_")
_LIBRARIES = [
    "torch._dynamo",
    "torch.nn.attention.bias",
    "matplotlib.figure",
    "huggingface_hub.file_download",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.siglip2.modeling_siglip2",
    "transformers.models.siglip2.image_processing_pil_siglip2",
    "diffusers.loaders.lora_pipeline",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "diffusers.pipelines.pipeline_utils",
]
_spares = []  # in a rank 0: the pid and the socket of each fork that waits to become a follower


class Forked:
    """The part of `subprocess.Popen` that Baton and its tests use."""

    def __init__(self, pid, args):
        self.pid, self.args, self.returncode = pid, args, None
        self._process = psutil.Process(pid)

    def wait(self, timeout=None):
        if self.returncode is None:
            try:
                self.returncode = int(self._process.wait(timeout))
            except psutil.TimeoutExpired:
                raise subprocess.TimeoutExpired(self.args, timeout) from None
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """It imports in the background, and ends when its caller does."""

    def __init__(self, env):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._env = _read_on_import(env)
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, env=env)

    def can_start(self, env):
        return _read_on_import(env) == self._env

    def start(self, module, args, env, cwd, stdout, stderr):
        """Like `python -m MODULE *args[1:]`."""
        request = json.dumps({"module": module, "args": args, "env": env, "cwd": str(cwd)}).encode()
        with self._lock:
            socket.send_fds(self._socket, [request], [stdout.fileno(), stderr.fileno()])
            return Forked(int(self._socket.recv(32)), args)


def _read_on_import(env):
    return {name: value for name, value in env.items() if not name.startswith(_READ_AT_RUN_TIME)}


def _run_main(module, args, title, standard_streams, keep=()):
    """In a new fork. It never returns."""
    status = 1
    try:
        for number, descriptor in enumerate(standard_streams):
            os.dup2(descriptor, number)
        # The parent's other files become /dev/null. They keep their numbers, since its objects still own those.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, null, *keep}:
            os.dup2(null, descriptor, inheritable=False)
        setproctitle.setproctitle(" ".join(title))
        sys.argv = args
        runpy.run_module(module, run_name="__main__")
        status = 0
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _run_child(command, stdin, stdout, pass_fds):
    os.setsid()
    _run_main("baton", command[command.index("baton") :], command, (stdin, stdout, 2), pass_fds)


def _fork_child(command, stdin, stdout, pass_fds, start_new_session):
    """Stands in for `subprocess.Popen` in a launcher and in a rank 0."""
    assert start_new_session
    if _spares:
        pid, link = _spares.pop()
        with link:
            request = [command, stdout, pass_fds, dict(os.environ)]
            socket.send_fds(link, [json.dumps(request).encode()], [stdin, *pass_fds])
        return Forked(pid, command)
    if psutil.Process().num_threads() > 1:  # one of them may hold a lock
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, pass_fds=pass_fds, start_new_session=True)
    if pid := os.fork():
        return Forked(pid, command)
    _run_child(command, stdin, stdout, pass_fds)


def _with_spares(run_service):
    """A rank 0 starts its followers once gRPC runs, which is too late to fork. So it forks them beforehand."""

    def run(settings, *rest, **extra):
        leads = hasattr(settings, "place") and not settings.place.rendezvous
        for _ in range(settings.world_size - 1 if leads else 0):
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if not (pid := os.fork()):
                ours.close()
                _wait_as_spare(theirs)
            theirs.close()
            _spares.append((pid, ours))
        run_service(settings, *rest, **extra)

    return run


def _wait_as_spare(link):
    while _spares:
        _spares.pop()[1].close()
    data, received, _, _ = socket.recv_fds(link, _MAX_REQUEST_BYTES, 16)
    if not data:
        os._exit(0)
    command, stdout, pass_fds, env = json.loads(data)
    os.environ.update(env)
    # The settings name the shared descriptors by the numbers that they have in rank 0.
    stdin, *shared = (fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(pass_fds) + 1) for descriptor in received)
    for descriptor, number in zip(shared, pass_fds, strict=True):
        os.dup2(descriptor, number)
    _run_child(command, stdin, stdout, pass_fds)


def _import_everything():
    from baton.cli.main import prepare_imports

    prepare_imports()
    for root in map(importlib.import_module, ("baton", "baton_gateway", "baton_services")):
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            if (
                not module.name.endswith(("__main__", ".int8")) and ".kernels." not in module.name
            ):  # the second would bring torchao out of hiding
                importlib.import_module(module.name)
    for name in _LIBRARIES:
        importlib.import_module(name)


def _serve():
    setproctitle.getproctitle()  # it finds the title by way of the environment, so before that changes
    gc.disable()
    _import_everything()
    gc.freeze()
    gc.enable()
    sys.modules["baton.launch.children"].subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _fork_child})
    commands = sys.modules["baton.cli.serve"]
    commands.run_service = _with_spares(commands.run_service)
    caller = socket.socket(fileno=os.dup(0))
    while True:
        data, streams, _, _ = socket.recv_fds(caller, _MAX_REQUEST_BYTES, 2)
        if not data:
            os._exit(0)
        request = json.loads(data)
        read_pid, write_pid = os.pipe()
        if not (middle := os.fork()):
            if pid := os.fork():
                os.write(write_pid, str(pid).encode())
                os._exit(0)
            os.environ.clear()
            os.environ.update(request["env"])
            os.chdir(request["cwd"])
            stdin = os.open(os.devnull, os.O_RDONLY)
            _run_main(request["module"], request["args"], request["args"], (stdin, *streams))
        os.waitpid(middle, 0)
        caller.send(os.read(read_pid, 32))
        for descriptor in (read_pid, write_pid, *streams):
            os.close(descriptor)


if __name__ == "__main__":
    _serve()
