"""What a decode step asks of a GPU, counted on the meta device at the real size, for the first of four ranks.

The step runs eagerly here. Under a CUDA graph the device runs the same kernels, and the host launches only sampling's.
"""

from dataclasses import dataclass
from functools import cache

import torch

from baton.v1.stage_pb2 import ArWork, Sampling
from baton_services.backends.attention import TRITON
from baton_services.backends.checked import PLAIN
from baton_services.backends.device_sampling import sample_on_device
from baton_services.kv.row import NO_LORAS, blocks_for
from baton_services.kv.store import KvStore
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.parallel.ranks import Ranks
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import DEFAULT_SECONDS, SessionStore
from tests.benchmarks.common import Row
from tests.support.counting import Counting
from tests.support.random_model import SMALL_VAE
from tests.support.real_size import REAL

SAMPLING = Sampling(temperature=0.6, top_k=1024, top_p=0.95)  # the published model's
MIXED = [100 + 125 * row for row in range(64)]


@dataclass(frozen=True)
class Counts:
    launches: int  # operations; a few take more than one kernel
    written: int  # the bytes of the tensors that they make
    waits: int


class CountingWaits(Counting):
    """The meta device has no values, so a copy to the host gives ones, and any other read raises."""

    waits = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket in (torch.ops.aten.to, torch.ops.aten._to_copy):
            source, options = arguments[0], options or {}
            target = next((each for each in (*arguments, *options.values()) if isinstance(each, torch.device)), None)
            if source.is_meta and target == torch.device("cpu"):
                self.waits += 1
                return torch.ones(source.shape, dtype=source.dtype)
            non_blocking = options.get("non_blocking") or any(each is True for each in arguments)
            self.waits += source.is_cpu and target == torch.device("meta") and not non_blocking
        return super().__torch_dispatch__(function, types, arguments, options)


@cache
def real_model(layers):
    config = Config(vae=SMALL_VAE, **REAL | {"num_hidden_layers": layers})
    with torch.device("meta"):
        model = HunyuanImage3(config, reads_tokens=True, writes_tokens=True, draws=False, ranks=Ranks(0, 4)).bfloat16()
    for layer in model.model.layers:
        layer.mlp.gate.float()
    return model


@torch.inference_mode()
def count_step(lengths, attention=TRITON, layers=REAL["num_hidden_layers"]):
    """One step of the scheduler, in which each row decodes the last of so many tokens."""
    model = real_model(layers)
    store = KvStore(model, sum(blocks_for(length) + 2 for length in lengths))
    store.pages.use_attention(attention)
    sessions, jobs = SessionStore(store, DEFAULT_SECONDS), []
    for length in lengths:
        work = ArWork(prompt={"ids": [7] * length}, script=[{"sample": {}}], sampling=SAMPLING, max_tokens=2)
        jobs.append(job := ArJob(work, model, store, 0, NO_LORAS, sessions))
        store.reserve(job.rows[0])
        store.commit(job.rows[0], length - 1)
    with CountingWaits() as seen:
        Scheduler(model, store, len(jobs), sessions, sample_on_device).step(jobs, [])
    assert [len(job.rows[0].ids) for job in jobs] == [length + 1 for length in lengths]
    # An operation in place returns all of its target. The block tables are uploaded, and not made.
    made = [each for each in seen.operations if not each.name.endswith("_") and "aten._to_copy" not in each.name]
    return Counts(len(seen.operations), sum(each.written for each in made), seen.waits)


def measure():
    one, short, mixed, plain = count_step([2000]), count_step([1] * 64), count_step(MIXED), count_step(MIXED, PLAIN)
    copied, gathered = mixed.written - short.written, plain.written - short.written
    detail = f"{copied / 1e9:.1f} GB; gathering copies {gathered / 1e9:.1f} GB"
    yield Row("Bytes of a decode step of 64 rows / with no history", mixed.written / short.written, detail, at_most=1)
    yield Row("Host waits in a decode step of 64 rows", mixed.waits, "for the tokens", at_most=1)
    detail = f"{mixed.launches:,} against {one.launches:,}; gathering takes {plain.launches:,}"
    yield Row("Launches for 64 rows of mixed lengths / for one", mixed.launches / one.launches, detail, at_most=1)
