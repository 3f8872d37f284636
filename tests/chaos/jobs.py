"""Jobs through two gateways on PostgreSQL while each part is killed in turn, and a worker's kill at many steps."""

import json
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

from baton import BatonError, Client, Progress
from baton.cli.sample_prompts import prompt_for
from tests.chaos import Finding
from tests.support.cases import psnr
from tests.support.processes import baton, free_port, running, wait_for, wait_for_replicas
from tests.support.stores import postgres

JOBS = [{"prompt": prompt_for(seed), "mode": "direct", "seed": seed, "steps": 10} for seed in range(1000)]
PAUSE_S = 5
WORKER = ["--dtype=float32", "--device=cpu", "--threads=1"]


class Part:
    """A process that comes back on its port."""

    def __init__(self, stack, *arguments):
        self.address = f"127.0.0.1:{(port := free_port())}"
        self._start = lambda: stack.enter_context(running(*arguments, "--port", port))
        self.start()

    def start(self):
        self._running = self._start()

    def kill(self):
        self._running.process.kill()
        self._running.process.wait()


def at_either(clients, call):
    """As a load balancer and a client that retries would."""
    for client in cycle(clients):
        try:
            return call(client)
        except BatonError as error:
            if error.code.name != "UNAVAILABLE":
                return error
            time.sleep(0.2)


def disturb(parts, stop, kills):
    for name, part in cycle(parts):
        if stop.wait(PAUSE_S):
            return
        part.kill()
        kills[name] += 1
        time.sleep(1)
        part.start()


def killed_jobs():
    with postgres() as database, tempfile.TemporaryDirectory() as outputs, ExitStack() as stack:
        kinds, url = ("ar", "ar", "dit", "dit"), database.new_database()
        workers = [Part(stack, "worker", kind, *WORKER) for kind in kinds]
        flags = [f"--worker={kind}={own.address}" for kind, own in zip(kinds, workers, strict=True)]
        gateways = [Part(stack, "gateway", *flags, "--jobs", url, "--outputs", outputs) for _ in range(2)]
        clients = [stack.enter_context(Client(own.address)) for own in gateways]
        wait_for(lambda: sum(own.ready for own in at_either(clients, Client.models)[0].replicas) == len(workers))
        callers = stack.enter_context(ThreadPoolExecutor(16))
        twins = list(callers.map(lambda own: clients[0].generate(**own), JOBS))
        time.sleep(1)  # until their usage records are written
        since = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())

        def submit(own):
            order = clients if own["seed"] % 2 else clients[::-1]
            time.sleep(0.5)  # so that faults meet submissions too
            return at_either(order, lambda client: client.submit(idempotency_key=str(own["seed"]), **own))

        parts = [("worker", workers[2]), ("gateway", gateways[0]), ("database", database)]
        parts += [("worker", workers[0]), ("gateway", gateways[1]), ("worker", workers[3]), ("database", database)]
        stop, kills, started = threading.Event(), Counter(), time.monotonic()
        disturbing = stack.enter_context(ThreadPoolExecutor(1)).submit(disturb, parts, stop, kills)
        try:
            jobs = list(callers.map(submit, JOBS))
            results = [at_either(clients, lambda client, job=job: list(client.watch(job))[-1]) for job in jobs]
        finally:
            stop.set()
        disturbing.result()
        stored = len(at_either(clients, lambda client: list(client.jobs())))
        records = json.loads(baton("usage", "--jobs", url, "--since", since, "--json").stdout)[""]["requests"]
    done = ", ".join(f"{count} of a {name}" for name, count in sorted(kills.items()))
    yield Finding("Kills during the jobs", f"{done}, in {time.monotonic() - started:.0f} s")
    pairs = [(result, twin) for result, twin in zip(results, twins, strict=True) if not isinstance(result, BatonError)]
    counts = [stored, len(pairs), records]
    yield Finding(
        "Jobs stored, succeeded, and with a usage record", str(counts)[1:-1], "1000", set(counts) == {len(JOBS)}
    )
    worst = min(psnr(result.images[0].to_pil(), twin.images[0].to_pil()) for result, twin in pairs)
    yield Finding("The worst job's image against a quiet run's", f"{worst:.1f} dB", "≥ 45", worst >= 45)


def killed_steps():
    request, redone = {"prompt": "a fox", "mode": "direct", "steps": 50, "n": 16, "seed": 0}, []
    with running("serve", "--replicas=dit=2", *WORKER) as served, Client(served.address) as client:
        for step in (1, 10, 25, 40):
            wait_for_replicas(client, 3)
            workers = [served.worker_at(own.address) for own in client.models()[0].replicas if own.stage == "dit"]
            before = {worker: worker.cpu_times().user for worker in workers}
            events = client.stream(**request)
            next(event for event in events if isinstance(event, Progress) and event.step >= step)
            # CPU time shows which worker has the request. A replica's reported load can lag by the whole request.
            spent = {worker: worker.cpu_times().user - before[worker] for worker in workers}
            max(spent, key=spent.get).kill()
            result = list(events)[-1]
            assert result.retries == 1, f"the kill at step {step} has missed the request"
            redone.append(result.steps.redone)
    yield Finding("Steps redone of 50, after kills at 1, 10, 25 and 40", str(redone)[1:-1], "≤ 5", max(redone) <= 5)


def measure():
    yield from killed_jobs()
    yield from killed_steps()
