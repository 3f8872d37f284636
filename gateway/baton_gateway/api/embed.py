"""`Embed`: each input is a plan of its own, and they share the AR stage's batch."""

import asyncio
from collections.abc import Iterator
from functools import partial

import numpy as np

from baton.config.limits import MAX_REQUEST_BYTES
from baton.config.request_checks import check_embed_limits
from baton.errors import invalid
from baton.rpc import tensors
from baton.v1 import gateway_pb2 as pb
from baton.v1.stage_pb2 import HIDDEN_LAST, HIDDEN_MEAN, ArWork, Prompt
from baton_gateway.api.adapter_versions import VersionChoice, Versions
from baton_gateway.api.call import TOKENIZERS, Call
from baton_gateway.api.keys import Tenant
from baton_gateway.planning.request import Truncation
from baton_gateway.planning.served_model import ServedModel
from baton_gateway.routing.failover import Route

_IN_FLIGHT = 32  # enough to fill a batch, and few enough to leave the worker's queue to others


async def embed(call: Call, message: pb.EmbedRequest) -> pb.EmbedResponse:
    model = call.model
    model.check_task("embed", "model")
    works = await TOKENIZERS.run(call.tenant.share, partial(_works, model, message, call.tenant))
    await call.charge.take({"tokens": sum(len(work.prompt.ids) for work in works)})
    left = dict(enumerate(works))
    scales = model.scales(message.adapters)
    used: Versions = {}
    response = pb.EmbedResponse()
    response.embeddings.extend(pb.Embedding() for _ in message.inputs)

    async def run_inputs(route: Route, versions: Versions, waiting: Iterator[tuple[int, ArWork]]) -> None:
        for number, work in waiting:
            decoder = tensors.Decoder("output", MAX_REQUEST_BYTES)
            cached = 0
            plan = model.planner.plan({route.last.stage.id: work}, route, message.priority, scales, versions)
            async with call.events(route, plan) as events:
                async for event in events:
                    cached += event.report.cached_tokens
                    call.usage.ar_seconds += event.report.timing.run_s
                    if event.HasField("output") and (tensor := decoder.feed(event.output.tensor)):
                        [vector] = tensor.to_array()
                        length = max(float(np.linalg.norm(vector)), 1e-12) if message.normalize else 1
                        response.embeddings[number].values[:] = (vector / length).tolist()
            response.usage.cached_tokens += cached
            response.usage.prompt_tokens += len(left.pop(number).prompt.ids)

    async def attempt(route: Route, versions: Versions) -> None:
        """Runs all the remaining inputs on one replica, so that fatal inputs cannot reach every worker at once."""
        nonlocal used
        if versions != used:  # all the vectors come from one version of each adapter
            used = versions
            left.update(enumerate(works))
            response.ClearField("usage")
        waiting = iter(list(left.items()))
        count = min(_IN_FLIGHT, model.min_capacity)
        runners = [asyncio.create_task(run_inputs(route, versions, waiting)) for _ in range(count)]
        try:
            await asyncio.gather(*runners)
        finally:
            for runner in runners:
                runner.cancel()

    hints, choice = model.route_hints(message, left[0].prompt, scales), VersionChoice(model.planner, scales)
    await call.failover.run(model.fleet, hints, message, partial(choice.run, call.caller, attempt))
    call.usage.prompt_tokens = response.usage.prompt_tokens
    return response


def _works(model: ServedModel, message: pb.EmbedRequest, tenant: Tenant) -> list[ArWork]:
    check_embed_limits(message)
    model.fleet.check_known()
    truncation = Truncation.of(message)
    context = model.context_tokens
    works = []
    add_special = message.add_special_tokens or not message.HasField("add_special_tokens")
    for number, entry in enumerate(message.inputs):
        ids = model.prompter.encode(entry.text) if entry.text else list(entry.token_ids)
        model.check_ids(f"inputs[{number}]", ids)
        if truncation:
            ids = list(truncation.cut(ids, truncation.tokens))
        before, after = model.prompter.bos_eos_ids if add_special and entry.text else ([], [])
        length = len(before) + len(ids) + len(after)
        if not 0 < length <= context:
            raise invalid(f"inputs[{number}]", f"makes {length} tokens; this model takes 1 to {context}")
        tenant.check_prompt(f"inputs[{number}]", length)
        prompt = Prompt(ids=before + ids + after, cache_salt=tenant.salt(message.cache_salt))
        works.append(ArWork(prompt=prompt, hidden=HIDDEN_MEAN if message.pooling == "mean" else HIDDEN_LAST))
    return works
