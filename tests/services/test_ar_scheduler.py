"""Batching, pre-emption and reuse, step by step on the reference model."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.fairness.share import Share
from baton.v1.stage_pb2 import HIDDEN_ALL, ArWork, Instruction, Prompt, Sample, Sampling
from baton_services.backends.checked import Backends
from baton_services.backends.sampling import sample_on_host
from baton_services.kv.prefill import CHUNK_TOKENS
from baton_services.kv.ram_cache import RamCache
from baton_services.kv.row import NO_LORAS
from baton_services.stages.dit.own_prefix import OwnPrefix
from tests.support import cases
from tests.support.ar_bench import Bench
from tests.support.cases import assert_close, raises
from tests.support.in_process import InProcess, gather, prefix_state, tokens_of


def text(ids, max_tokens, salt="", **more):
    sampling = Sampling(temperature=1, top_p=1, seed=len(ids))
    script = [Instruction(sample=Sample())]
    return ArWork(
        prompt=Prompt(ids=ids, cache_salt=salt), script=script, sampling=sampling, max_tokens=max_tokens, **more
    )


def tokens(count, first=0):
    return [(first + 7 * i) % 500 for i in range(count)]


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    return InProcess(cases.checkpoint_copy(tmp_path_factory.mktemp("model"), generation_config={"drop_think": True}))


REQUEST = st.fixed_dictionaries(
    {
        "system": st.sampled_from(["", "be brief " * 4, "be brief " * 9]),
        "prompt": st.sampled_from(["a cat", "a cat " * 7, "a dog " * 12]),
        "mode": st.sampled_from(["direct", "recaption", "think"]),
        "guidance": st.sampled_from([1, 3]),
        "seed": st.integers(0, 1),
    }
)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(REQUEST, st.integers(0, 20), st.integers(0, 2)), min_size=2, max_size=5),
    st.sampled_from([24, 30, 200]),
    st.sampled_from([0, 3, 200]),
    st.integers(1, 5),
    st.randoms(use_true_random=True),
)
def test_a_request_gives_the_same_tokens_and_state_whatever_happens_around_it(
    forgetful, requests, blocks, cached_blocks, max_batch, chance
):
    bench, jobs = Bench(forgetful.ar, blocks, cached_blocks, max_batch), {}
    works = [forgetful.work(**options, max_tokens=20, temperature=5) for options, _, _ in requests]
    for now in range(1000):
        for number, (_, arrival, priority) in enumerate(requests):
            if arrival == now:
                jobs[number] = bench.add(works[number].ar, priority)
        assert len(bench.step(stalled=[job for job in bench.jobs if chance.random() < 0.15])) <= max_batch
        if now >= 20 and not bench.jobs:
            break
    assert bench.store.free == blocks
    for number, work in enumerate(works):
        written, alone = gather(jobs[number], forgetful.ar), forgetful.write(work)
        assert written.token_ids == alone.token_ids
        assert_close(written.state, alone.state)


@pytest.mark.parametrize("cached_blocks", [0, 64])
def test_when_memory_runs_out_the_lowest_is_preempted_and_ends_with_the_same_tokens(tiny, cached_blocks):
    works = [text(tokens(20, first), 60) for first in range(3)]
    bench = Bench(tiny.ar, blocks=9, cached_blocks=cached_blocks)
    low, high, middle = jobs = [bench.add(work, priority) for work, priority in zip(works, (0, 2, 1), strict=True)]
    losses = []
    while bench.jobs:
        resident = [job for job in jobs if job.resident]
        bench.step()
        losses += [job for job in resident if not job.resident]
    assert losses[0] is low
    assert losses.count(high) == 1  # when it finished
    assert losses.index(high) < max(i for i, job in enumerate(losses) if job is middle)
    assert [tokens_of(job) for job in jobs] == [tokens_of(Bench(tiny.ar).run(work)[0]) for work in works]
    assert [job.rows[0].num_cached_tokens for job in jobs] == [0, 0, 0]
    assert (sum(bench.passes) == 3 * (20 + 59)) == bool(cached_blocks)  # the cache spares it all recomputing


def test_a_flood_that_fills_the_batch_and_the_memory_does_not_hold_up_another_key(tiny):
    bench = Bench(tiny.ar, blocks=12, max_batch=6, fair=True)
    for first in range(20):
        bench.add(text(tokens(20, first), 100), priority=1000, share=Share("flood"))
    for _ in range(10):
        bench.step()
    bench.passes.clear()
    small = bench.add(work := text(tokens(40, 99), 8), share=Share("other"))
    while not small.finished:
        bench.step()
    assert sum(bench.passes) <= 2.2 * (40 + 7)
    assert tokens_of(small) == tokens_of(Bench(tiny.ar).run(work)[0])


@pytest.mark.parametrize("seed", range(4))
def test_keys_that_compete_for_memory_all_finish_and_do_not_keep_preempting_each_other(tiny, seed):
    choose = random.Random(seed)
    works = [text(tokens(choose.choice([3, 20, 60]), first), choose.choice([2, 30])) for first in range(8)]
    shares = [Share("a"), Share("b", 3), Share("c")]
    bench, jobs = Bench(tiny.ar, blocks=7, cached_blocks=0, max_batch=4, fair=True), []
    for work in works:
        jobs.append(bench.add(work, choose.randrange(2), share=choose.choice(shares)))
        bench.step()
    bench.run()
    roomy = Bench(tiny.ar, cached_blocks=0)
    assert list(map(tokens_of, jobs)) == list(map(tokens_of, roomy.run(*works)))
    assert sum(bench.passes) < 2 * sum(roomy.passes)


def test_a_stalled_job_gives_up_its_place_and_its_memory_whatever_its_rank(tiny):
    bench = Bench(tiny.ar, blocks=4, max_batch=1)
    stalled, other = bench.add(text(tokens(40), 20), priority=9), bench.add(text(tokens(40, 1), 5))
    assert bench.step() == [stalled]
    for _ in range(5):
        bench.step([stalled])
    assert other.finished


def test_streams_flow_and_short_prompts_start_while_a_long_prompt_is_read(tiny):
    bench = Bench(tiny.ar)
    stream = bench.add(text(tokens(5), 50))
    bench.step()
    long, short = bench.add(text(tokens(1500, 1), 1)), bench.add(text(tokens(30, 2), 50))
    for steps in itertools.count(1):
        bench.step()
        assert (len(stream.outbox), len(short.outbox)) == (steps + 1, steps)
        if long.finished:
            break
    assert steps == 6
    assert max(bench.passes) <= CHUNK_TOKENS["cpu"] + 31


def test_requests_that_arrive_together_compute_and_hold_their_common_start_once(tiny):
    bench = Bench(tiny.ar, blocks=40 + 16)
    jobs = [bench.add(text(tokens(640) + tokens(5, first), 3)) for first in range(8)]
    assert max(len(bench.step()) for _ in range(7)) == 8
    assert [job.rows[0].num_cached_tokens for job in jobs] == [0] + [640] * 7
    assert sum(bench.passes) == 640 + 8 * (5 + 2)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 32, 45])
def test_a_repeated_prompt_computes_only_its_last_token(tiny, length):
    bench = Bench(tiny.ar)
    [first], [again] = (bench.run(text(tokens(length), 20)) for _ in range(2))
    assert (again.rows[0].num_cached_tokens, tokens_of(again)) == (length - 1, tokens_of(first))


def test_a_follow_up_reuses_the_generated_tokens_but_only_under_the_same_salt(tiny):
    bench = Bench(tiny.ar)
    [first] = bench.run(text(tokens(20), 25, salt="a"))
    follow_up = first.rows[0].ids + tokens(9)
    [same], [other], [none] = (bench.run(text(follow_up, 4, salt)) for salt in ("a", "b", ""))
    assert [job.rows[0].num_cached_tokens for job in (same, other, none)] == [44, 0, 0]
    assert tokens_of(same) == tokens_of(other)


def test_a_block_is_not_reused_after_another_start(tiny):
    bench = Bench(tiny.ar)
    bench.run(text(tokens(16, 1) + tokens(40), 1), text(tokens(16, 2) + tokens(40, 3), 1))
    assert bench.run(text(tokens(16, 2) + tokens(40), 1))[0].rows[0].num_cached_tokens == 16


def test_a_small_cache_keeps_the_start_of_a_long_prompt(tiny):
    bench = Bench(tiny.ar, cached_blocks=4)
    bench.run(text(tokens(200), 1))
    bench.run(text(tokens(10, 1), 1))
    assert bench.run(text(tokens(200), 1))[0].rows[0].num_cached_tokens == 3 * 16


def test_the_unconditional_row_comes_from_the_cache_for_another_prompt(tiny):
    bench, options = Bench(tiny.ar), {"mode": "recaption", "max_tokens": 100, "temperature": 100, "size": "64x64"}
    bench.run(tiny.work("a cat", seed=0, **options).ar)
    bench.passes.clear()
    [job] = bench.run(tiny.work("a dog " * 3, seed=1, **options).ar)
    other_length, bench.passes = sum(bench.passes), []
    [job] = bench.run(tiny.work("a dog " * 3, seed=2, **options).ar)
    assert other_length > 200
    assert sum(bench.passes) < 110
    assert_close(gather(job, tiny.ar).state, prefix_state(tiny.ar, *(row.ids for row in job.rows)))


@torch.inference_mode()
def test_a_dit_stage_with_no_upstream_has_the_cache_too(tiny):
    cache, prompt = RamCache(tiny.dit, 1 << 24), Prompt(ids=tokens(40), unconditional_ids=tokens(40, 1))
    first, again = (OwnPrefix(prompt, tiny.dit, cache, NO_LORAS) for _ in range(2))
    assert torch.equal(torch.stack(first.advance()), torch.stack(again.advance()))
    assert [row.num_cached_tokens for row in first.rows + again.rows] == [0, 0, 40, 40]


@pytest.mark.parametrize("fault", ["exception", "nan"])
def test_a_request_that_fails_in_a_batch_fails_alone(fault):
    model = InProcess(cases.CHECKPOINT).ar
    works = [text(tokens(9, first) + [600] * (first == 2), 6) for first in range(5)]
    expected = [tokens_of(job) for job in Bench(model).run(*works)]
    if fault == "nan":
        model.model.wte.weight[600] = torch.nan
    else:
        model.model.wte.register_forward_hook(
            lambda _, inputs, output: output[:1].view(7) if 600 in inputs[0] else None
        )
    jobs = Bench(model).run(*works)
    assert [job.error and job.error.code.name for job in jobs] == [None, None, "INTERNAL", None, None]
    assert [tokens_of(job) for job in jobs] == [*expected[:2], [], *expected[3:]]


def test_a_request_that_can_never_fit_is_refused_and_an_unset_limit_shrinks(tiny):
    bench = Bench(tiny.ar, blocks=4)
    with raises("INVALID_ARGUMENT", "kv_size.*holds 64", field="prompt"):
        bench.add(text(tokens(64), 1))
    with raises("INVALID_ARGUMENT", "kv_size.*room for 24", field="max_tokens"):
        bench.add(text(tokens(40), 25))
    [job] = bench.run(text(tokens(40), 2**31 - 1, shrink_to_fit=True))
    assert (len(tokens_of(job)), job.truncated) == (24, True)


def test_a_step_whose_sampling_fails_is_repeated_with_no_hidden_state_lost(tiny):
    def one_at_a_time(logits, requests):
        if len(requests) > 1:
            raise torch.OutOfMemoryError
        return sample_on_host(logits, requests)

    works = [text(tokens(length), 3, hidden=HIDDEN_ALL) for length in (5, 9)]
    bench = Bench(tiny.ar)
    bench.scheduler._sample = one_at_a_time
    for job, wanted in zip(bench.run(*works), Bench(tiny.ar).run(*works), strict=True):
        assert tokens_of(job) == tokens_of(wanted)
        assert_close(*(torch.cat([x for x in each.outbox if torch.is_tensor(x)]) for each in (job, wanted)))


def test_a_cpu_keeps_the_plain_back_ends_and_says_so(tiny):
    Bench(tiny.ar, backends=(backends := Backends()))
    assert backends.running == {"attention": "plain", "decode graphs": "plain", "sampling": "plain"}
