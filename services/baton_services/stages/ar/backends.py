"""Chooses the AR stage's back ends at start-up.

The leader runs each trial on all the ranks and judges all their results, so the ranks always agree.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from baton.v1.stage_pb2 import Sample, Sampling
from baton_services.backends.attention import TRITON, attend_through
from baton_services.backends.checked import PLAIN, Backends
from baton_services.backends.device_sampling import sample_on_device
from baton_services.backends.sampling import PickRequest, SampleBatch, Sampler, sample_on_host
from baton_services.kv.forward import Span, compute
from baton_services.kv.forward_batch import pack
from baton_services.kv.graphs import DecodeGraphs, buckets_for
from baton_services.kv.pages import PagedState
from baton_services.kv.row import BLOCK_SIZE, Row, blocks_for
from baton_services.kv.store import KvStore
from baton_services.models.interfaces import AttentionParams, SequenceModel
from baton_services.parallel.ranks import on_all_ranks

_TRIAL_LENGTHS = (1, 17, 300, 1100)
_TRIAL_SAMPLINGS = (
    Sampling(temperature=0, repetition_penalty=1.5),
    Sampling(temperature=1, top_p=1, seed=1),
    Sampling(temperature=0.6, top_k=1024, top_p=0.95, seed=2),
    Sampling(temperature=1.2, top_p=0.6, repetition_penalty=1.2, seed=3, logprobs=3),
    Sampling(temperature=0.8, top_k=5, top_p=1, min_p=0.05, seed=4),
)


@torch.inference_mode()
def choose_backends(model: SequenceModel, store: KvStore, max_batch: int, backends: Backends) -> SampleBatch:
    """Sets the empty store's attention and graphs, and returns the sampler. On a CPU the plain ones are the fastest."""
    on_gpu = model.device.type == "cuda"
    kernels = {TRITON: TRITON} if on_gpu else {}
    attention = backends.choose("attention", partial(_attention_trial, model, store), PLAIN, kernels, model.dtype)
    model.ranks.call(PagedState.use_attention, store.pages, attention)

    # Gathering has shapes that grow with the rows, which a graph cannot hold.
    capture: Callable[[], DecodeGraphs | None] = cache(lambda: DecodeGraphs(model, store.pages, buckets_for(max_batch)))
    graphs = {"cuda": capture} if attention == TRITON else {}
    trial = partial(_graphs_trial, model, store)
    store.graphs = backends.choose("decode graphs", trial, lambda: None, graphs, model.dtype)()

    samplers: dict[str, SampleBatch] = {"device": sample_on_device} if on_gpu else {}
    return backends.choose("sampling", partial(_sampling_trial, model), sample_on_host, samplers)


def _attention_trial(model: SequenceModel, store: KvStore, name: str) -> Tensor:
    return model.ranks.call_and_gather(0, model.ranks.size, _attend_to_noise, store.pages, name)


@on_all_ranks
def _attend_to_noise(pages: PagedState, name: str) -> Tensor:
    """Decodes rows of several lengths, in scattered blocks of a state of its own, once for each kind of layer."""
    generator, like = torch.Generator().manual_seed(0), pages.state
    _, _, _, kv_heads, d = like.shape
    free = torch.randperm(sum(map(blocks_for, _TRIAL_LENGTHS)), generator=generator).tolist()
    state = torch.full((1, 2, len(free) * BLOCK_SIZE, kv_heads, d), torch.nan)
    spans = []
    for length in _TRIAL_LENGTHS:
        row = Row([0] * length)
        row.block_table = [free.pop() for _ in range(blocks_for(length))]
        state[0, :, list(map(row.slot, range(length)))] = torch.randn(2, length, kv_heads, d, generator=generator)
        spans.append(Span(row, length - 1, length))
    batch, state = pack(spans).to(like.device), state.to(like)
    outputs = []
    for params in _kinds(pages.attention_params):
        queries = torch.randn(len(spans), params.heads or kv_heads, d, generator=generator)
        queries *= 2 / (params.scale * d**0.5 if params.scale else 1)  # so that a few keys have most of the weight
        keys, values = torch.randn(2, len(spans), kv_heads, d, generator=generator).to(like)
        outputs.append(attend_through(name, batch, state, [params])(0, queries.to(like), keys, values).flatten())
    return torch.cat(outputs)


def _kinds(layers: Sequence[AttentionParams]) -> list[AttentionParams]:
    return list({(each.heads, each.window, each.softcap, each.sinks is None): each for each in layers}.values())


def _graphs_trial(model: SequenceModel, store: KvStore, graphs: Callable[[], DecodeGraphs | None]) -> Tensor:
    """The logits of a few steps. Its rows fill their bucket, since other shapes would round differently."""
    store.graphs = graphs()
    generator = torch.Generator().manual_seed(0)
    logits: list[Tensor] = []
    for count in (min(2, store.capacity), 1):  # the second overwrites the first, which the next trial must not find
        rows = [Row([]) for _ in range(count)]
        try:
            for position in range(min(3, model.context_length)):
                for row in rows:
                    row.ids.append(int(torch.randint(model.vocab_size, (), generator=generator)))
                    row.needs_logits = True
                    store.reserve(row)
                logits += compute(model, store, [Span(row, position, position + 1) for row in rows]).logits.values()
        finally:
            for row in reversed(rows):
                store.rewind(row, 0)
    return torch.stack(logits)


def _sampling_trial(model: SequenceModel, sample: SampleBatch) -> Tensor:
    logits = 3 * torch.randn(len(_TRIAL_SAMPLINGS), model.vocab_size, generator=torch.Generator().manual_seed(0))
    logits = logits.bfloat16().float()  # with ties, as a model's have
    requests = []
    for settings, scores in zip(_TRIAL_SAMPLINGS, logits, strict=True):
        banned, seen = scores.topk(2).indices.tolist()
        step = Sample(banned_ids=[banned], id_limit=model.vocab_size - 1)
        requests.append(PickRequest(Sampler(settings, 0), [seen], step))
    ids = []
    for pick in sample(logits.to(model.device), requests):
        assert pick
        ids.append(pick.token)
        if pick.logprob:
            ids += [entry.token_id for entry in pick.logprob.top]
    return torch.tensor(ids)
