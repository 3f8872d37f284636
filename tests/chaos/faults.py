"""Miniature requests while workers are killed, frozen and drained, each against its twin from a quiet run."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from baton import BatonError, Client
from baton.cli.sample_prompts import prompt_for
from tests.chaos import Finding
from tests.support.cases import psnr
from tests.support.processes import frozen, running

REQUESTS = [{"prompt": prompt_for(seed), "mode": "recaption", "seed": seed, "steps": 10} for seed in range(500)]
AT_ONCE, PAUSE_S, TIMEOUT_S, HUNG_S = 16, 2, 3, 120


def disturb(served, client, stop, faults):
    """It leaves each stage one ready replica."""
    choose = random.Random(0)
    while not stop.wait(PAUSE_S):
        replicas = client.models()[0].replicas
        whole = [r for r in replicas if all(other.ready for other in replicas if other.stage == r.stage)]
        if not whole:
            continue
        fault = min(("kill", "freeze", "drain"), key=lambda name: (faults[name], choose.random()))
        with suppress(psutil.Error):
            victim = served.worker_at(choose.choice(whole).address)
            if fault == "freeze":
                with frozen(victim):
                    time.sleep(TIMEOUT_S + 1.5)
            else:
                victim.kill() if fault == "kill" else victim.terminate()
            faults[fault] += 1


def measure():
    flags = ["--replicas=ar=2", "--replicas=dit=2", "--dtype=float32", "--device=cpu", f"--worker-timeout={TIMEOUT_S}"]
    with running("serve", *flags) as served, Client(served.address) as client, ThreadPoolExecutor(AT_ONCE) as callers:

        def outcome(request):
            try:
                return client.generate(timeout=HUNG_S, **request)
            except BatonError as error:
                return error

        twins = list(callers.map(lambda request: client.generate(**request), REQUESTS))
        stop, faults, started = threading.Event(), Counter(), time.monotonic()
        with ThreadPoolExecutor(1) as thread:
            disturbing = thread.submit(disturb, served, client, stop, faults)
            try:
                results = list(callers.map(outcome, REQUESTS))
            finally:
                stop.set()
            seconds = time.monotonic() - started
            disturbing.result()
    errors = Counter(result.code.name for result in results if isinstance(result, BatonError))
    pairs = [(result, twin) for result, twin in zip(results, twins, strict=True) if not isinstance(result, BatonError)]
    retries = [result.retries for result, _ in pairs]
    done = ", ".join(f"{count} {name}s" for name, count in sorted(faults.items()))
    yield Finding("Faults", f"{done} in {seconds:.0f} s; {sum(retries)} retries, at most {max(retries)} in one request")
    slowest = max(result.timings.total_s for result, _ in pairs)
    figure = f"{errors.total()}{f' {dict(errors)}' if errors else ''}; the slowest took {slowest:.0f} s"
    yield Finding(f"Requests lost or hung, of {len(REQUESTS)}", figure, "0", not errors)
    other = sum(result.token_ids != twin.token_ids for result, twin in pairs)
    yield Finding("Texts that differ from their twin's", str(other), "0", not other)
    worst = min(psnr(result.images[0].to_pil(), twin.images[0].to_pil()) for result, twin in pairs)
    yield Finding("The worst image against its twin", f"{worst:.1f} dB", "≥ 45", worst >= 45)
