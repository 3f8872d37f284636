"""`Generate`: a request is checked, planned, and sent to its pipeline's last stage."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import structlog

from baton import metrics, tracing
from baton.v1 import gateway_pb2 as pb
from baton_gateway.call import Call
from baton_gateway.failover import Route
from baton_gateway.fleet import Wish
from baton_gateway.prompts import Work
from baton_gateway.request import Request, check_request
from baton_gateway.responses import Responses
from baton_gateway.served_model import Scales

log = structlog.get_logger()

# Requests with images wait for one of these threads, which bounds the memory of decoded pictures.
_DECODERS = ThreadPoolExecutor(2, "images")
_MOST_WAITED_S = 600  # in the metrics, which one wrong `arrival_time` must not swamp


async def generate(call: Call, message: pb.GenerateRequest, arrived: float) -> None:
    model, caller = call.model, call.caller
    waited = max(0, time.time() - message.arrival_time) if message.HasField("arrival_time") else 0
    # In threads, so that a long prompt or a large image stalls no other stream.
    threads = _DECODERS if message.images or any(turn.images for turn in message.messages) else None
    request, scales, work, wish = await asyncio.get_running_loop().run_in_executor(threads, _prepare, call, message)
    tracing.phase("prepare", arrived, time.perf_counter())
    log.info("request started", model=model.alias, seed=request.seed, prompt_tokens=work.prompt_tokens)
    responses = Responses(request, work, model.prompter.part_after, caller.request_id, arrived, waited)

    async def attempt(route: Route) -> None:
        if work.ar:
            work.ar.replay[:] = responses.token_ids
            work.ar.hold_as = secrets.token_hex(16) if request.resumable else ""
        responses.begin_attempt(route)
        async with call.events(route, model.plan(work.ar, work.dit, route, message.priority, scales)) as events:
            async for event in events:
                if event.HasField("report"):
                    route.release(event.report.timing.stage)
                for response in responses.translate(event):
                    await caller.write(response)
                if responses.stopped:
                    break

    if wish.holder and not model.fleet.find(wish.holder):
        await model.fleet.refresh()  # another gateway may have heard of that worker sooner
    await call.failover.run(model.fleet, wish, message, attempt)
    last = responses.done()
    excess = max(0, waited - _MOST_WAITED_S)
    metrics.QUEUE_WAIT.observe(last.done.timings.queue_s - excess)
    if responses.token_ids:
        metrics.FIRST_TOKEN.labels(model.alias).observe(last.done.timings.first_token_s - excess)
    await caller.write(last)


def _prepare(call: Call, message: pb.GenerateRequest) -> tuple[Request, Scales, Work, Wish]:
    model, tenant = call.model, call.tenant
    request = replace(check_request(message, model.pipeline), cache_salt=tenant.salt(message.cache_salt))
    tenant.check_images(request)
    scales = model.scales(message.adapters)
    work = model.work(request, scales)
    first = work.ar or work.dit
    assert first
    tenant.check_prompt(request.longest_field(work.prompt_tokens), work.prompt_tokens)
    tenant.check_prompt("negative_prompt", len(first.prompt.unconditional_ids))
    if work.dit:
        tenant.check_drawing(work.dit)
    wish = model.wish(message, first.prompt, scales)
    return request, scales, work, replace(wish, prefix=None, holder=request.resume.holder) if request.resume else wish
