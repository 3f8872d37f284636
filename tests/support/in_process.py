"""A request's whole journey in one process: the same plans, jobs and steps, with no gRPC and no engine thread."""

from dataclasses import dataclass
from functools import cached_property

import torch

from baton.client import build_request
from baton.settings import ModelSettings
from baton_gateway.prompts import load_prompter
from baton_gateway.request import check_request
from baton_services.ar import stage as ar_stage
from baton_services.ar.job import ArJob
from baton_services.dit import scheduler
from baton_services.dit.handoff import Handoff
from baton_services.dit.job import DitJob
from baton_services.models import load_model
from baton_services.sequences import Sequence
from baton_services.state_wire import State
from baton_services.tensors import from_raw


@dataclass
class Written:
    job: ArJob
    token_ids: list
    handoff: Handoff


class InProcess:
    def __init__(self, folder, pipeline=None, dtype=torch.float32, device="cpu"):
        self.checkpoint, self.pipeline = ModelSettings(model=str(folder), pipeline=pipeline).open()
        self.prompter = load_prompter(self.checkpoint, self.pipeline)
        self._place = (torch.device(device), dtype)

    @cached_property
    def ar(self):
        return load_model(self.checkpoint, "ar", False, *self._place)[0]

    @cached_property
    def dit(self):
        return load_model(self.checkpoint, "dit", True, *self._place)[0]

    def work(self, prompt, **options):
        return self.prompter.work(check_request(build_request(prompt, options), self.pipeline))

    @torch.inference_mode()
    def write(self, work):
        job = ArJob(work.ar, self.ar)
        while not job.finished:
            ar_stage.step(self.ar, [job])
        if job.error:
            raise job.error
        written = Written(job, [], Handoff(self.ar))
        for event in job.outbox:
            if isinstance(event, State):
                written.handoff.add_piece(event.start, from_raw(event.tensor))
            else:
                written.handoff.add_tokens(event)
                written.token_ids += event.ids
        return written

    def dit_job(self, work, written=None):
        source = (written or self.write(work)).handoff if work.ar else Sequence(work.dit.prompt, self.dit)
        return DitJob(work.dit, source, self.dit)

    @torch.inference_mode()
    def denoise(self, job):
        while job.source is not None or job.denoising:
            scheduler.step(self.dit, [job])
        return job.latents

    @torch.inference_mode()
    def draw(self, job):
        while not job.finished:
            scheduler.step(self.dit, [job])
        if job.error:
            raise job.error
        return job.outbox[-1]
