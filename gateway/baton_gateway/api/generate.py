"""`Generate`: a request is checked, planned, and sent to its pipeline's last stage."""

import hashlib
import secrets
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import structlog

from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import ArWork
from baton_gateway.api.adapter_versions import VersionChoice, Versions
from baton_gateway.api.call import DECODERS, TOKENIZERS, Call
from baton_gateway.api.delivery import NO_PREVIEWS, Delivery
from baton_gateway.api.prepared import Prepared, SharedPlan
from baton_gateway.planning import rewriting
from baton_gateway.planning.request import TemplateOptions, check_request
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Route
from baton_gateway.streaming.journal import Journal
from baton_gateway.streaming.responses import Responses

log = structlog.get_logger()

_SHORT_BYTES = 1024  # a request of this size is planned on the event loop
_RESULTS = ("tokens", "image", "output")  # the events that another attempt does not replace
_DENOISING = ("progress", "journal", "image")
_MAX_WAITED_S = 600  # caps the wait in the metrics, so that one wrong `arrival_time` cannot swamp them


async def generate(call: Call, message: pb.GenerateRequest, arrived: float, shared: SharedPlan | None) -> None:
    model, written = call.model, None
    waited = max(0, time.time() - message.arrival_time) if message.HasField("arrival_time") else 0
    prepared, delivery = await _prepare_once(call, message, arrived, shared), Delivery(call, message)
    if not (call.job and call.job.is_charged):
        await call.charge.take(prepared.cost)
    elif prepared.work.ar:  # only its prompt is paid for, and the jobs before it may have written the rest
        await call.charge.take({"tokens": 1})
    await delivery.check_inputs((prepared.drawn or prepared).request)
    if (drawing := prepared.drawing) is not None:
        responses = await _run(call, delivery, prepared, message, arrived, waited)
        written = responses.done().done
        notices = rewriting.set_prompt(drawing, prepared.message, responses.text, prepared.model)
        prepared = await _prepare(call, partial(_plan, call, model, rewritten=True), drawing, time.perf_counter())
        prepared = prepared.with_notices(notices)
    last = (await _run(call, delivery, prepared, message, arrived, waited)).done()
    if written:
        rewriting.merge(last.done, written, waited)
    excess = max(0, waited - _MAX_WAITED_S)
    metrics.QUEUE_WAIT.observe(last.done.timings.queue_s - excess)
    if last.done.usage.completion_tokens:
        metrics.FIRST_TOKEN.labels(model.alias).observe(last.done.timings.first_token_s - excess)
    await delivery.end(last)


async def plan_only(call: Call, message: pb.GenerateRequest) -> Prepared:
    """Refuses all that `generate` would refuse before it calls a worker."""
    return await _prepare_once(call, message, time.perf_counter(), None)


async def _run(
    call: Call, delivery: Delivery, prepared: Prepared, message: pb.GenerateRequest, arrived: float, waited: float
) -> Responses:
    """Sends all the events but the last. `message` is the caller's own, by which failover knows the request."""
    if delivery.hides_previews and (dit := prepared.work.dit) and dit.previews:
        dit.previews, prepared = 0, prepared.with_notices([NO_PREVIEWS])
    model, request, work, hints = prepared.model, prepared.request, prepared.work, prepared.hints
    log.info("request started", model=model.alias, seed=request.seed, prompt_tokens=work.prompt_tokens)
    responses = Responses(request, work, model.prompter.part_after, call.caller.request_id, arrived, waited)

    job = call.job if work.dit else None
    planned = [own.SerializeToString(deterministic=True) for own in work.stages.values()] if job else []

    def context(versions: Versions) -> bytes:
        """Stands for all that a job's steps depend on. An earlier try may have had other weights or other tokens."""
        rest = repr((model.identity, sorted(versions.items()), responses.token_ids)).encode()
        return hashlib.sha256(b"".join([*planned, rest])).digest()

    async def attempt(route: Route, versions: Versions) -> None:
        for stage_id, stage_work in work.stages.items():
            if isinstance(stage_work, ArWork):
                stage_work.replay[:] = responses.token_ids_by_stage[stage_id]
        if work.ar and request.resumable:
            work.ar.hold_as = secrets.token_hex(16)
        responses.begin_attempt(route)
        plan = model.planner.plan(work.stages, route, prepared.message.priority, prepared.scales, versions)
        if work.dit and call.failover.retries:
            journal.begin_attempt(plan.dit if plan.HasField("dit") else plan.upstream.plan.dit, versions)
        is_checked = not job
        async with call.events(route, plan) as events:
            async for event in events:
                if not is_checked and event.WhichOneof("event") in _DENOISING:
                    journal.check_context(context(versions))
                    is_checked = True
                journal.note(event)
                call.usage.prompt_tokens = work.prompt_tokens  # so that they count even if the caller leaves
                if event.HasField("report"):
                    route.release(event.report.timing.stage)
                if event.WhichOneof("event") in _RESULTS:
                    prepared.versions.keep(versions)
                for response in responses.translate(event):
                    await delivery.write(response)
                if responses.stopped:
                    break

    if hints.holder and not model.fleet.find(hints.holder):
        await model.fleet.refresh()  # another gateway may have heard of that worker sooner
    with nullcontext(job.journal) if job else closing(Journal()) as journal:
        await call.failover.run(model.fleet, hints, message, partial(prepared.versions.run, call.caller, attempt))
    responses.redone = journal.redone
    return responses


async def _prepare_once(call: Call, message: pb.GenerateRequest, since: float, shared: SharedPlan | None) -> Prepared:
    plan = partial(_plan_with_defaults, call)
    if shared is None:
        return await _prepare(call, plan, message, since)
    if not shared.filled.is_set():
        shared.fill(await _prepare(call, plan, message, since))
    return shared.copy_for(message)


async def _prepare(
    call: Call, plan: Callable[[pb.GenerateRequest], Prepared], message: pb.GenerateRequest, since: float
) -> Prepared:
    """Plans a large request in a thread, so that it stalls no other stream. A short one costs less than the switch."""
    if message.images or message.control or any(turn.images for turn in message.messages):
        prepared = await DECODERS.run(call.share, partial(plan, message))
    elif message.HasField("prompt_embeds") or message.additional_information or message.ByteSize() > _SHORT_BYTES:
        prepared = await TOKENIZERS.run(call.share, partial(plan, message))
    else:
        prepared = plan(message)
    tracing.phase("prepare", since, time.perf_counter())
    return prepared


def _plan_with_defaults(call: Call, message: pb.GenerateRequest) -> Prepared:
    prepared, notices = call.model.defaults.plan(message, call.template, call.model.tasks, partial(_plan_first, call))
    return prepared.with_notices(notices) if notices else prepared


def _plan_first(call: Call, message: pb.GenerateRequest) -> Prepared:
    """Plans the rewriting stage, if the request has one, and otherwise the model's own stages."""
    model, writer = call.model, call.model.writer
    if not writer or rewriting.is_direct(message):
        return _plan(call, model, message)
    writing, drawing = rewriting.split_request(message, writer, model)
    drawn = _plan(call, model, drawing)  # first, so that a bad option is refused before anything is written
    prepared = _plan(call, writer, writing)
    return replace(prepared, work=rewriting.as_caption(prepared.work, writer, writing), drawing=drawing, drawn=drawn)


def _plan(call: Call, model: ServedModel, message: pb.GenerateRequest, rewritten: bool = False) -> Prepared:
    tenant = call.tenant
    template = call.template if model is call.model else TemplateOptions()  # the rewriting stage has its own
    request = check_request(message, model.pipeline)
    request = replace(request, cache_salt=tenant.salt(message.cache_salt), template=template)
    tenant.check_images(request)
    scales = model.scales(message.adapters)
    work = model.work(request, scales)
    if not rewritten:  # a rewritten prompt is the model's text, so the key's limit does not apply
        tenant.check_prompt(request.longest_field(work.prompt_tokens), work.prompt_tokens)
    tenant.check_prompt("negative_prompt", work.negative_tokens)
    if work.dit:
        tenant.check_drawing(work.dit, work.costly_option)
    hints = model.route_hints(message, work.prompt, scales)
    hints = replace(hints, prefix=None, holder=request.resume.holder) if request.resume else hints
    return Prepared(model, message, request, scales, work, hints, VersionChoice(model.planner, scales))
