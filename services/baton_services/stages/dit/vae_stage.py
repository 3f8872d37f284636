"""The stage that only decodes videos and writes their files, so that the DiT stage's device only denoises."""

import time
from collections.abc import Sequence
from dataclasses import fields

import torch

from baton.rpc.server import Caller
from baton.v1.gateway_pb2 import StageTiming
from baton.v1.stage_pb2 import Report, RunRequest, RunResponse
from baton_services.kv.row import LoraSelection
from baton_services.models.interfaces import Reader
from baton_services.runtime.device import CoreShare
from baton_services.runtime.engine import Engine, Job
from baton_services.runtime.fair_queue import share_of
from baton_services.stages.dit.pictures import PictureEncoder, image_chunks
from baton_services.stages.dit.runner import Runner
from baton_services.stock import record
from baton_services.stock.model import VIDEOS
from baton_services.stock.video import Video
from baton_services.transfer.tensors import to_raw
from baton_services.transfer.upstreams import Upstreams
from baton_services.transfer.wire import NamedTensor


def as_tensor(videos: Sequence[Video], model: Reader) -> NamedTensor:
    """What the DiT stage sends."""
    plain = [[getattr(video, field.name) for field in fields(Video)] for video in videos]
    data = bytearray(record.to_bytes(plain, model.device, model.dtype))
    return NamedTensor(VIDEOS, 0, 0, to_raw(torch.frombuffer(data, dtype=torch.uint8)))


class VaeStage:
    context_tokens = 0

    def __init__(self, runner: Runner, cores: CoreShare, upstreams: Upstreams) -> None:
        self._model, self._upstreams = runner.model, upstreams
        self._pictures = PictureEncoder(runner, cores)
        self.engine = Engine[Job[None]](lambda *_: {}, cores, runner.model.device)  # it has no steps

    async def run(self, plan: RunRequest, loras: LoraSelection, caller: Caller) -> None:
        [tensors] = (await self._upstreams.receive(plan, self._model, caller)).take()
        started, data = time.perf_counter(), tensors.pop(VIDEOS).numpy().tobytes()
        for values in record.from_bytes(data, self._model.device, self._model.dtype):
            for chunk in image_chunks(await self._pictures.video(Video(*values), plan.decode, share_of(plan))):
                await caller.write(RunResponse(image=chunk))
        timing = StageTiming(stage=plan.stage, run_s=time.perf_counter() - started)
        await caller.write(RunResponse(report=Report(timing=timing)))
