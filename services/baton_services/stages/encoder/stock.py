"""The encoder stage of a stock pipeline. It records the encoders' part of a call, and sends the record."""

import hashlib
import json

import diffusers
import torch

from baton.rpc.server import Caller
from baton.v1.stage_pb2 import EncoderWork, PipelineCall, RunRequest
from baton_services.kv.encoder_cache import Entry
from baton_services.kv.row import LoraSelection
from baton_services.kv.store import PromptCache
from baton_services.models.interfaces import KvShape
from baton_services.runtime.device import CPU, CoreShare
from baton_services.runtime.engine import Engine, Job
from baton_services.runtime.fair_queue import size_class
from baton_services.stages.encoder.cache import CacheLayout
from baton_services.stages.encoder.stage import serve_job
from baton_services.stages.pipeline_inputs import inputs_of
from baton_services.stock.encoding import encode
from baton_services.stock.model import RECORD, StockModel
from baton_services.transfer.tensors import to_raw
from baton_services.transfer.wire import NamedTensor

_WIDTH = 4096
CACHE_LAYOUT = CacheLayout(KvShape(1, 1, _WIDTH, parts=1), 0, CPU, torch.uint8)  # a record is kept as rows of bytes
_VERSION = "record 1"
_SIZE_BYTES = 8


class StockEncoderJob(Job[NamedTensor]):
    def __init__(self, work: EncoderWork, priority: int, loras: LoraSelection) -> None:
        super().__init__(priority)
        self.work, self.loras = work, loras
        self.cached_tokens = 0
        self.lane = size_class(len(work.prompt.ids) + work.call.ByteSize() // 4096)

    def release(self) -> None:
        pass


class StockEncoderStage:
    context_tokens = 0

    def __init__(self, model: StockModel, cores: CoreShare, cache: PromptCache | None, hang_seconds: float) -> None:
        self._model, self._cache, self._hang_seconds = model, cache, hang_seconds
        self.engine = Engine[StockEncoderJob](self.step, cores, model.device)

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        await serve_job(self.engine, StockEncoderJob(plan.encoder, plan.priority, loras), plan, caller)

    def step(self, ready: list[StockEncoderJob], stalled: list[StockEncoderJob]) -> dict[StockEncoderJob, int]:
        job = ready[0]
        job.start()
        with job.failing_alone():
            job.outbox.append(NamedTensor(RECORD, 0, 0, to_raw(self._record(job))))
            job.steps_run = 1
            job.finish()
        return {job: 1}

    def _record(self, job: StockEncoderJob) -> torch.Tensor:
        work = job.work
        key = _key_of(work.call, job.loras)
        if (cached := self._get(key)) is not None:
            job.cached_tokens = len(work.prompt.ids)
            return cached
        encoded = encode(
            self._model, inputs_of(work.call, self._model, job.loras.scales), work.seed, self._hang_seconds
        )
        record = torch.frombuffer(bytearray(encoded.record), dtype=torch.uint8)
        if not encoded.is_random:
            self._entry(key, len(record)).put(record)
            self._entry(key + b" size", _SIZE_BYTES).put(torch.tensor([len(record)]).view(torch.uint8))
        return record

    def _get(self, key: bytes) -> torch.Tensor | None:
        if (size := self._entry(key + b" size", _SIZE_BYTES).get()) is None:
            return None
        return self._entry(key, int(size.view(torch.long))).get()

    def _entry(self, key: bytes, size: int) -> Entry:
        return Entry(key, (size,), CACHE_LAYOUT, self._cache)


def _key_of(call: PipelineCall, loras: LoraSelection) -> bytes:
    """Any argument may reach an encoder, but for the steps."""
    values = {name: value for name, value in json.loads(call.values).items() if name != "steps"}
    rest = PipelineCall()
    rest.CopyFrom(call)
    rest.values = json.dumps([values, _VERSION, diffusers.__version__, loras.identity.hex()], sort_keys=True)
    return hashlib.sha256(rest.SerializeToString(deterministic=True)).digest()
