"""A request's whole journey in one process: the same plans, jobs and steps, with no gRPC and no engine thread."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace

import torch

from baton.client.requests import build_request
from baton.config.families import detect_family
from baton.config.settings import ModelSettings
from baton.v1.stage_pb2 import Prompt, Tokens
from baton_gateway.planning.families import load_prompter
from baton_gateway.planning.plan import Planner
from baton_gateway.planning.request import check_request
from baton_services.backends.sampling import sample_on_host
from baton_services.kv.forward import forward
from baton_services.kv.prefill import StepBudget
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.row import NO_LORAS, LoraSelection, Row
from baton_services.kv.store import KvStore
from baton_services.models import load_model
from baton_services.models.interfaces import Rows, StepInputs, TensorSpec
from baton_services.stages.ar.backends import choose_backends
from baton_services.stages.ar.job import ArJob
from baton_services.stages.ar.scheduler import Scheduler
from baton_services.stages.ar.sessions import DEFAULT_SECONDS, SessionStore
from baton_services.stages.dit import scheduler
from baton_services.stages.dit.block_runner import BlockRunner
from baton_services.stages.dit.job import DitJob
from baton_services.stages.dit.own_prefix import OwnPrefix
from baton_services.stages.encoder import job as encoder
from baton_services.transfer.handoff import Handoff
from baton_services.transfer.tensors import from_raw
from baton_services.transfer.wire import NamedTensor
from baton_services.weights.build import BuildConfig


@torch.inference_mode()
def prefix_state(model, *rows):
    """[layers, 2, kv heads, the tokens of all the rows, d], computed from the start."""
    prefix = OwnPrefix(Prompt(ids=rows[0], unconditional_ids=rows[1] if rows[1:] else []), model, None, NO_LORAS)
    while (state := prefix.advance()) is None:
        pass
    return torch.cat(state, dim=3)


@torch.inference_mode()
def last_logits(model, texts):
    """[texts, vocabulary], from passes that the texts share: chunks of the prompts, then one decoded token each."""
    store, rows = KvStore(model, 64), [Row(ids[:-1]) for ids in texts]
    store.state.fill_(torch.nan)  # as unwritten memory may be
    while any(row.pending for row in rows):
        forward(model, store, StepBudget(store).take(rows))
    for row, ids in zip(rows, texts, strict=True):
        row.ids, row.needs_logits = ids, True
    logits = forward(model, store, StepBudget(store).take(rows)).logits
    return torch.stack([logits[row] for row in rows])


def rows_on(model, states, grid):
    """A row of an image of its own for each prefix."""
    step = StepInputs(*torch.ones(4, len(states), device=model.device))
    return Rows([model.condition({"kv": state}, {}, grid) for state in states], step, range(len(states)), grid)


def tokens_of(job):
    return [token for event in job.outbox if isinstance(event, Tokens) for token in event.ids]


@dataclass
class Written:
    job: ArJob
    token_ids: list
    handoff: Handoff

    @property
    def rows(self):
        return [row.ids for row in self.job.rows]

    @property
    def state(self):
        """As `prefix_state` lays it out."""
        return torch.cat([row["kv"] for row in self.handoff.take()], dim=3)


def reader_for(model):
    """Reads all that an AR stage with this model can send."""
    kv = model.kv_shape
    reads = {
        "kv": TensorSpec((kv.layers, 2, kv.heads, None, kv.head_dim)),
        "token_ids": TensorSpec((None,), upper_bound=model.vocab_size),
    }
    return SimpleNamespace(reads=reads, context_length=model.context_length, device=model.device, dtype=model.dtype)


def handoff_of(job, reader):
    if job.error:
        raise job.error
    handoff = Handoff(reader)
    for event in job.outbox:
        if isinstance(event, NamedTensor):
            if event.wait:
                event.wait()
            handoff.add(event.name, event.row, event.start, from_raw(event.tensor))
    return handoff


def gather(job, model):
    return Written(job, tokens_of(job), handoff_of(job, reader_for(model)))


class InProcess:
    def __init__(self, folder, pipeline=None, dtype=torch.float32, device="cpu", adapters=None, components=(), **keys):
        sources = {"controlnets": keys.get("controlnets", {})}
        sources["components"] = {name: str(source) for name, source in dict(components).items()}
        settings = ModelSettings(model=str(folder), pipeline=pipeline, **sources)
        self.checkpoint, self.pipeline = settings.open()
        self.is_stock = detect_family(self.checkpoint).name == "stock"
        self.prompter = load_prompter(self.checkpoint, self.pipeline)
        self._planner = Planner(detect_family(self.checkpoint), self.pipeline, "", 0)
        self._build, self._adapters = BuildConfig("ar", False, torch.device(device), dtype, **keys), adapters
        self._sample = sample_on_host

    @cached_property
    def ar(self):
        return load_model(self.checkpoint, self._build, self._adapters).model

    @cached_property
    def dit(self):
        own_prefix = not self.is_stock or len(self.pipeline.stages) == 1
        return load_model(
            self.checkpoint, replace(self._build, kind="dit", own_prefix=own_prefix), self._adapters
        ).model

    @cached_property
    def encoder(self):
        return load_model(self.checkpoint, replace(self._build, kind="encoder"), self._adapters).model

    @cached_property
    def runner(self):
        if not self.is_stock:
            return BlockRunner(self.dit, None)
        from baton_services.stages.dit.stock_runner import StockRunner

        return StockRunner(self.dit)

    @cached_property
    def stock_encoder(self):
        from baton_services.stages.encoder.stock import CACHE_LAYOUT, StockEncoderStage

        return StockEncoderStage(self.encoder, None, RamCache(CACHE_LAYOUT, 64 << 20), 30)

    @cached_property
    def store(self):
        store = KvStore(self.ar, 256)
        self._sample = choose_backends(self.ar, store, 1, self._build.backends)
        return store

    @property
    def backends(self):
        """Those chosen so far, by job."""
        return self._build.backends.running

    def work(self, prompt="", **options):
        """A step cache gets just the settings that are given."""
        message = build_request(prompt, options)
        request = check_request(message, self.pipeline)
        if self.pipeline.draws and (self.checkpoint.has_parts or request.latents_shape):  # only these need the geometry
            request = replace(request, dit_info=self.runner.describe())
        work = self.prompter.work(request)
        self._planner.connect(work.stages)
        if message.cache_backend:
            work.dit.cache_backend = message.cache_backend
            work.dit.cache_config.CopyFrom(message.cache_config)
        return work

    @torch.inference_mode()
    def write(self, work, store=None, scales=None):
        store = store or self.store
        sessions = SessionStore(store, DEFAULT_SECONDS)
        job = ArJob(work.ar, self.ar, store, 0, LoraSelection(scales or {}), sessions)
        while not job.finished:
            Scheduler(self.ar, store, 1, sessions, self._sample).step([job], [])
        job.release()
        return gather(job, self.ar)

    def dit_job(self, work, written=None, scales=None):
        loras = LoraSelection(scales or {})
        prefix = None
        if work.encoder and self.is_stock:
            from baton_services.stages.encoder.stock import StockEncoderJob

            job = StockEncoderJob(work.encoder, 0, replace(loras, identity=repr(scales).encode()))
            with torch.inference_mode():
                self.stock_encoder.step([job], [])
            handoff = handoff_of(job, self.dit)
        elif work.encoder:
            job = encoder.EncoderJob(work.encoder, Handoff(self.encoder), self.encoder, 0, loras)
            with torch.inference_mode():
                encoder.Scheduler(self.encoder, 1, None).step([job], [])
            handoff = handoff_of(job, self.dit)
        elif work.ar:
            handoff = handoff_of((written or self.write(work, scales=scales)).job, self.dit)
        else:
            handoff = Handoff(self.dit)
            prefix = OwnPrefix(work.dit.prompt, self.dit, None, loras) if work.dit.prompt.ids else None
        return DitJob(work.dit, handoff, self.runner, 0, loras, prefix)

    @torch.inference_mode()
    def denoise(self, job):
        """The first image's latents."""
        steps = scheduler.Scheduler(self.runner, 8)
        while not job.finished:
            steps.step([job], [])
        if job.error:
            raise job.error
        return job.results[0]

    def draw(self, job):
        return self.runner.decode(self.denoise(job))
