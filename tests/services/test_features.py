"""Images, embeddings, hidden states and held sequences in the AR stage's scheduler and caches."""

import random
import time

import numpy as np
import pytest
import torch
from PIL import Image

from baton.v1.stage_pb2 import HIDDEN_ALL, HIDDEN_LAST, HIDDEN_MEAN, ArWork, Instruction, Prompt, Resumption, Sample
from baton_services.kv import prefill
from baton_services.kv.disk_cache import DiskCache
from baton_services.models.hunyuan_image3.vae import Encoder
from baton_services.stages.ar import sessions
from tests.support import cases
from tests.support.ar_bench import Bench
from tests.support.cases import assert_close, raises
from tests.support.in_process import InProcess, gather, tokens_of

WIDE = Image.open(cases.CASES_FOLDER / "input-wide.png").convert("RGB")
DIRECT = {"mode": "direct", "size": "256x256"}


@pytest.fixture(scope="module", autouse=True)
def _each_picture_through_the_vae_once():
    """It takes seconds, and these tests have one set of weights and a few pictures."""
    real, known = Encoder.forward, {}

    def forward(encoder, pixels):
        if (key := (pixels.shape, pixels.numpy().tobytes())) not in known:
            known[key] = real(encoder, pixels)
        return known[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "forward", forward)
        yield


@pytest.fixture
def counted():
    stack, encodings = InProcess(cases.CHECKPOINT), []
    stack.ar.vision_aligner.register_forward_hook(lambda *_: encodings.append(1))
    return stack, encodings


def text(ids, most=5, **fields):
    return ArWork(prompt=Prompt(ids=ids), script=[Instruction(sample=Sample())], max_tokens=most, **fields)


def hidden_of(job):
    return torch.cat([event for event in job.outbox if isinstance(event, torch.Tensor)])


def test_a_second_edit_neither_encodes_nor_prefills_the_picture(counted):
    stack, encodings = counted
    bench, second = Bench(stack.ar), stack.work("make it night", images=[WIDE], **DIRECT).ar
    bench.run(stack.work("a cat", images=[WIDE], **DIRECT).ar)
    bench.passes.clear()
    [job] = bench.run(second)
    assert (len(encodings), sum(bench.passes) < 80) == (1, True)
    assert_close(gather(job, stack.ar).state, gather(Bench(stack.ar, cached_blocks=0).run(second)[0], stack.ar).state)
    assert len(encodings) == 2  # with no cache, once for both rows

    bench.run(stack.work("a cat", images=[WIDE], system="It now stands elsewhere.", **DIRECT).ar)
    assert len(encodings) == 2
    [salted] = bench.run(stack.work("a cat", images=[WIDE], cache_salt="other", **DIRECT).ar)
    assert (len(encodings), salted.rows[0].num_cached_tokens) == (3, 0)


def test_an_encoded_picture_outlives_a_restart_on_disk(counted, tmp_path):
    (stack, encodings), states = counted, []
    for system in ("one", "another"):
        bench = Bench(stack.ar)
        bench.store.cache = DiskCache(stack.ar, 1 << 26, tmp_path, "")
        work = stack.work("a cat", images=[WIDE], system=system, **DIRECT).ar
        states.append(gather(bench.run(work)[0], stack.ar).state)
        bench.store.cache.close()
    assert len(encodings) == 1
    assert_close(states[1], stack.write(stack.work("a cat", images=[WIDE], system="another", **DIRECT)).state)


def test_different_images_and_embeddings_share_nothing(tiny):
    other, embeds = WIDE.copy(), np.random.default_rng(0).normal(size=(40, 64))
    other.putpixel((other.width // 2, other.height - 1), (0, 255, 0))
    changed = embeds.copy()
    changed[-1, -1] += 1
    for first, second in (
        ({"prompt": "a", "images": [WIDE]}, {"prompt": "a", "images": [other]}),
        ({"prompt_embeds": embeds}, {"prompt_embeds": changed}),
    ):
        bench = Bench(tiny.ar)
        reused = [bench.run(tiny.work(**o, **DIRECT).ar)[0].rows[0].num_cached_tokens for o in (first, second, first)]
        assert reused[:2] == [0, 0]
        assert reused[2] > 40


@pytest.mark.parametrize("seed", range(4))
def test_chunks_eviction_and_preemption_leave_an_images_state_as_it_is(tiny, seed, monkeypatch):
    choose, small = random.Random(seed), [WIDE.resize((40, 24)), WIDE.resize((20, 30))]
    works = [
        tiny.work(
            "a " * choose.randint(1, 20), images=[choose.choice(small)], system="b " * choose.randrange(2) * 9, **DIRECT
        )
        for _ in range(4)
    ]
    expected = [tiny.write(work).state for work in works]
    monkeypatch.setitem(prefill.CHUNK_TOKENS, "cpu", choose.choice([7, 40, 256]))
    bench, jobs = Bench(tiny.ar, blocks=50, cached_blocks=choose.choice([9, 30])), []
    for priority, work in enumerate(works):
        jobs.append(bench.add(work.ar, priority))
        bench.step()
    bench.run()
    for job, state in zip(jobs, expected, strict=True):
        assert_close(gather(job, tiny.ar).state, state)


def test_hidden_states_come_once_each_whatever_is_cached_or_preempted(tiny):
    ids, bench = list(range(300)), Bench(tiny.ar, blocks=24)
    [first] = bench.run(text(ids, hidden=HIDDEN_ALL))
    assert len(hidden_of(first)) == 304
    again = bench.add(text(ids, hidden=HIDDEN_ALL))
    bench.step()
    bench.add(text(ids[::-1]), priority=1)
    bench.step()
    assert not again.resident
    last, mean = bench.run(*(ArWork(prompt=Prompt(ids=ids), hidden=kind) for kind in (HIDDEN_LAST, HIDDEN_MEAN)))
    assert_close(hidden_of(again), hidden_of(first))
    assert_close(hidden_of(last), hidden_of(first)[299:300])
    assert_close(hidden_of(mean), hidden_of(first)[:300].mean(0, keepdim=True))


def test_mean_pooling_does_not_wait_for_blocks_that_it_cannot_reuse(tiny):
    bench = Bench(tiny.ar)
    bench.run(*(ArWork(prompt=Prompt(ids=[*range(20), last]), hidden=HIDDEN_MEAN) for last in range(8)))
    assert bench.passes == [8 * 21]


def follow_up(length, ids=(7, 8, 9), name="held", **fields):
    return text(ids, resume=Resumption(name=name, length=length), **fields)


@pytest.mark.parametrize("length", [3, 32, 40, 44, 45])
def test_a_follow_up_computes_only_what_is_new_even_with_no_cache(tiny, length):
    bench = Bench(tiny.ar, cached_blocks=0)
    [first] = bench.run(text(range(40), hold_as="held"))
    [whole] = Bench(tiny.ar).run(text([*first.rows[0].ids[:length], 7, 8, 9]))
    for _ in range(2):
        bench.passes.clear()
        [job] = bench.run(follow_up(length))
        assert tokens_of(job) == tokens_of(whole)
        assert bench.passes[0] == 3 + (length == 45)  # an answer's last token has not been read


def test_a_hold_gives_way_to_a_running_request_and_can_still_be_resumed(tiny):
    bench = Bench(tiny.ar, blocks=4, cached_blocks=0)
    bench.run(text(range(40), hold_as="held"))
    [before] = bench.run(follow_up(45))
    bench.run(text(range(50, 105)))
    [after] = bench.run(follow_up(45))
    assert (tokens_of(after), before.rows[0].num_cached_tokens, after.rows[0].num_cached_tokens) == (
        tokens_of(before),
        44,
        0,
    )


def test_holds_end_and_are_bounded(tiny, monkeypatch):
    bench = Bench(tiny.ar)
    bench.run(text(range(40), hold_as="held"))
    salted = follow_up(45)
    salted.prompt.cache_salt = "other"
    with raises("INVALID_ARGUMENT", "cache_salt", field="resume"):
        bench.add(salted)
    with raises("ALREADY_EXISTS"):
        bench.add(text([1], hold_as="held"))
    monkeypatch.setattr(sessions, "_MAX_BYTES", 5000)
    with raises("RESOURCE_EXHAUSTED", field="resumable"):
        bench.add(text([1], hold_as="more"))
    later = time.monotonic() + 301
    monkeypatch.setattr(time, "monotonic", lambda: later)
    with raises("NOT_FOUND", field="resume"):
        bench.add(follow_up(45))
    bench.run(text([1], hold_as="more"))
    assert bench.store.free == bench.store.capacity - 1
