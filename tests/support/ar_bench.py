import torch

from baton.fairness.share import ANYONE
from baton_services.backends.sampling import sample_on_host
from baton_services.kv.ram_cache import ENTRY_BYTES, RamCache
from baton_services.kv.row import NO_LORAS
from baton_services.kv.store import KvStore, block_bytes
from baton_services.runtime.fair_queue import FairQueue
from baton_services.stages.ar.backends import choose_backends
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import SessionStore


class Bench:
    """Does the engine's part by hand, and counts the tokens of each pass. With `fair`, a token takes a second."""

    def __init__(self, model, blocks=256, cached_blocks=256, max_batch=64, seconds=300, backends=None, fair=False):
        self.model, self.jobs, self.passes = model, [], []
        self.queue = FairQueue() if fair else None
        cache = RamCache(model, cached_blocks * (block_bytes(model) + ENTRY_BYTES)) if cached_blocks else None
        self.store = KvStore(model, blocks, cache)
        sample = choose_backends(self, self.store, max_batch, backends) if backends else sample_on_host
        self.store.state.fill_(torch.nan)
        self.sessions, self._held = SessionStore(self.store, seconds), []
        self.scheduler = Scheduler(self, self.store, max_batch, self.sessions, sample)

    def __getattr__(self, name):
        return getattr(self.model, name)

    def forward(self, batch, attend):
        self.passes.append(len(batch.ids))
        return self.model.forward(batch, attend)

    def add(self, work, priority=0, loras=NO_LORAS, share=ANYONE):
        self.jobs.append(job := ArJob(work, self.model, self.store, priority, loras, self.sessions))
        job.share = share
        if work.hold_as:
            self._held.append(job)
        self.jobs.sort(key=lambda job: job.sort_key)
        return job

    @torch.inference_mode()
    def step(self, stalled=()):
        ready = [job for job in self.jobs if job not in stalled]
        ordered = self.queue.order(ready) if self.queue else ready
        parts = self.scheduler.step(ordered, [job for job in self.jobs if job in stalled])
        batch = list(parts)
        if self.queue:
            self.queue.charge(parts, sum(parts.values()))
            assert batch or not ready
        else:
            assert batch[:1] == ready[:1]
        for job in [job for job in batch if job.finished]:
            job.release()
            self.jobs.remove(job)
        held = {block for job in self.jobs + self._held for row in job.rows for block in row.block_table}
        assert len(held) + self.store.free == self.store.capacity
        return batch

    def run(self, *works):
        jobs = [self.add(work) for work in works]
        while self.jobs:
            self.step()
        return jobs
