"""`Generate`: a request is checked, planned, and sent to its pipeline's last stage."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import structlog

from baton.telemetry import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.api.call import Call
from baton_gateway.planning import rewriting
from baton_gateway.planning.families import Work
from baton_gateway.planning.request import Request, check_request
from baton_gateway.planning.served_model import Scales, ServedModel
from baton_gateway.routing.failover import Route
from baton_gateway.routing.fleet import RouteHints
from baton_gateway.streaming.responses import Responses

log = structlog.get_logger()

# Requests with images wait for one of these threads, which bounds the memory of decoded pictures.
_DECODERS = ThreadPoolExecutor(2, "images")
_MOST_WAITED_S = 600  # in the metrics, which one wrong `arrival_time` must not swamp


@dataclass(frozen=True)
class _Prepared:
    model: ServedModel
    request: Request
    scales: Scales
    work: Work
    hints: RouteHints


async def generate(call: Call, message: pb.GenerateRequest, arrived: float) -> None:
    model, written = call.model, None
    waited = max(0, time.time() - message.arrival_time) if message.HasField("arrival_time") else 0
    if model.writer and message.mode != pb.MODE_DIRECT:
        writing, drawing = rewriting.divide(message, model.writer, model)
        await _prepare(call, model, drawing, arrived)  # so that a bad option is refused before anything is written
        prepared = await _prepare(call, model.writer, writing, arrived)
        prepared = replace(prepared, work=rewriting.as_caption(prepared.work, model.writer, writing))
        responses = await _run(call, prepared, message, arrived, waited)
        written = responses.done().done
        notices = rewriting.set_prompt(drawing, writing, responses.text, model.writer)
        prepared = await _prepare(call, model, drawing, time.perf_counter(), rewritten=True)
        prepared = replace(prepared, work=replace(prepared.work, notices=notices + prepared.work.notices))
    else:
        prepared = await _prepare(call, model, message, arrived)
    last = (await _run(call, prepared, message, arrived, waited)).done()
    if written:
        rewriting.merge(last.done, written, waited)
    excess = max(0, waited - _MOST_WAITED_S)
    metrics.QUEUE_WAIT.observe(last.done.timings.queue_s - excess)
    if last.done.usage.completion_tokens:
        metrics.FIRST_TOKEN.labels(model.alias).observe(last.done.timings.first_token_s - excess)
    await call.caller.write(last)


async def _run(
    call: Call, prepared: _Prepared, message: pb.GenerateRequest, arrived: float, waited: float
) -> Responses:
    """Sends all the events but the last."""
    model, request, work, hints = prepared.model, prepared.request, prepared.work, prepared.hints
    log.info("request started", model=model.alias, seed=request.seed, prompt_tokens=work.prompt_tokens)
    responses = Responses(request, work, model.prompter.part_after, call.caller.request_id, arrived, waited)

    async def attempt(route: Route) -> None:
        if work.ar:
            work.ar.replay[:] = responses.token_ids
            work.ar.hold_as = secrets.token_hex(16) if request.resumable else ""
        responses.begin_attempt(route)
        async with call.events(route, model.plan(work.by_kind, route, message.priority, prepared.scales)) as events:
            async for event in events:
                if event.HasField("report"):
                    route.release(event.report.timing.stage)
                for response in responses.translate(event):
                    await call.caller.write(response)
                if responses.stopped:
                    break

    if hints.holder and not model.fleet.find(hints.holder):
        await model.fleet.refresh()  # another gateway may have heard of that worker sooner
    await call.failover.run(model.fleet, hints, message, attempt)
    return responses


async def _prepare(
    call: Call, model: ServedModel, message: pb.GenerateRequest, since: float, rewritten: bool = False
) -> _Prepared:
    """In threads, so that a long prompt or a large image stalls no other stream."""
    threads = _DECODERS if message.images or any(turn.images for turn in message.messages) else None
    prepared = await asyncio.get_running_loop().run_in_executor(threads, _plan, call, model, message, rewritten)
    tracing.phase("prepare", since, time.perf_counter())
    return prepared


def _plan(call: Call, model: ServedModel, message: pb.GenerateRequest, rewritten: bool) -> _Prepared:
    tenant = call.tenant
    request = replace(check_request(message, model.pipeline), cache_salt=tenant.salt(message.cache_salt))
    if model is call.model:  # not the one that rewrites its prompts
        request = replace(request, template=call.template)
    tenant.check_images(request)
    scales = model.scales(message.adapters)
    work = model.work(request, scales)
    if not rewritten:  # or the user would answer for a model's words
        tenant.check_prompt(request.longest_field(work.prompt_tokens), work.prompt_tokens)
    tenant.check_prompt("negative_prompt", work.negative_tokens)
    if work.dit:
        tenant.check_drawing(work.dit)
    hints = model.hints(message, work.prompt, scales)
    hints = replace(hints, prefix=None, holder=request.resume.holder) if request.resume else hints
    return _Prepared(model, request, scales, work, hints)
