"""The DiT stage's step. The job that has waited longest has the turn, and takes along all that can share its pass."""

import time

import torch

from baton_services.dit.handoff import Handoff
from baton_services.dit.job import DitJob
from baton_services.dit.own_prefix import OwnPrefix
from baton_services.engine import isolating
from baton_services.models.interfaces import DitModel, StepInputs


def step(model: DitModel, jobs: list[DitJob]) -> list[DitJob]:
    for job in jobs:
        job.start()
        if isinstance(job.source, Handoff):
            with job.failing_alone():
                job.begin(job.source.take(), model)
    first = min(jobs, key=lambda job: job.served_at)
    batch = [job for job in jobs if job.denoising and job.grid == first.grid] if first.denoising else [first]
    now = time.perf_counter()
    for job in batch:
        job.served_at = now
        if job.denoising and not job.steps_run:
            job.denoising_from = now
    with first.failing_alone():
        if isinstance(first.source, OwnPrefix):
            if (prefix := first.source.advance()) is not None:
                first.begin(prefix, model)
        elif first.denoising:
            isolating(batch, lambda part: _denoise(model, part))
        elif not first.finished:
            first.decode(model)
    return jobs


def _denoise(model: DitModel, jobs: list[DitJob]) -> None:
    """One pass for every guidance row of images of one size, each at its own step."""
    inputs = StepInputs(*torch.tensor([job.step_inputs for job in jobs], device=model.device).T)
    image_of_row = torch.tensor([i for i, job in enumerate(jobs) for _ in range(job.rows)], device=model.device)
    hidden = model.embed(torch.stack([job.latents for job in jobs]), inputs)[image_of_row]
    hidden = model.blocks(hidden, [job.condition for job in jobs])
    velocities = model.output(hidden, inputs.select(image_of_row), jobs[0].grid)
    for job, own in zip(jobs, velocities.split([job.rows for job in jobs]), strict=True):
        job.advance(own)
