"""Activations as the meta device counts them, against the allocator's own record and the real model's known peaks."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from structlog.testing import capture_logs

from baton.config.checkpoint import Checkpoint
from baton.config.settings import WorkerSettings
from baton_services.models import hunyuan_image3
from baton_services.runtime.activations import Activations, count_activations, peak_of
from baton_services.runtime.memory_plan import build_for
from tests.support.cases import CHECKPOINT
from tests.support.causal_lms import tiny_config
from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES
from tests.support.real_size import write_real_config

GIB = 2**30


def counted(folder, kind, device="cuda:0", **keys):
    checkpoint, settings = Checkpoint(str(folder)), WorkerSettings(kind=kind, **keys)
    return count_activations(checkpoint, settings, build_for(checkpoint, settings, torch.device(device)))


@torch.inference_mode()
def measured_peak(work):
    """The most bytes that the CPU's allocator had given out at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return write_real_config(tmp_path_factory.mktemp("real"))


@torch.inference_mode()
def test_only_tensors_that_are_alive_together_count():
    given = torch.empty(1000, dtype=torch.uint8, device="meta")

    def work():
        x = given.view(10, 100).add_(1)
        for _ in range(5):
            x = (x + 1)[:1].expand(10, 100)  # a view keeps all of its base

    assert peak_of(work) == 2000


@torch.inference_mode()
def test_attention_counts_as_a_fused_kernel():
    queries = torch.empty(2, 8, 4096, 128, dtype=torch.bfloat16, device="meta")
    assert peak_of(lambda: F.scaled_dot_product_attention(queries, queries, queries)) == queries.nbytes


def test_the_count_is_near_the_peak_of_a_real_step_and_a_real_decode(pipelines):
    folder = pipelines("flux")[1]
    stack, expected = InProcess(folder), counted(folder, "dit", "cpu", dtype="float32")
    job = stack.dit_job(stack.work("a cat", size="1024x1024", negative_prompt="dull", true_cfg_scale=2))
    with torch.inference_mode():
        job.begin()
    assert measured_peak(lambda: stack.runner.predict(job.states)) == pytest.approx(expected.denoise, rel=0.15)
    assert measured_peak(lambda: stack.runner.decode(job.states[0].latents)) == pytest.approx(expected.decode, rel=0.15)


def test_the_real_autoencoder_takes_10_gib_to_decode_and_8_to_encode_on_rank_0(real):
    activations = counted(real, "dit", tensor_parallel=4, own_prefix=True)
    assert activations.decode / GIB == pytest.approx(10.0, abs=0.1)
    assert activations.encode / GIB == pytest.approx(8.0, abs=0.1)
    assert activations.peak == activations.encode + activations.decode
    assert activations.of_rank(1).peak == activations.denoise > activations.prefill > 0


def test_a_smaller_batch_and_smaller_tiles_need_less(real):
    usual, small = (counted(real, "dit", tensor_parallel=4, **keys) for keys in ({}, {"max_batch": 1, "vae_tile": 512}))
    assert small.denoise == pytest.approx(usual.denoise / 2, rel=0.05)
    assert small.decode == pytest.approx(usual.decode / 4, rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_stages_of_a_diffusers_family_are_counted(pipelines, family):
    folder = pipelines(family)[1]
    first, dit = counted(folder, "ar" if family == "glm_image" else "encoder"), counted(folder, "dit")
    assert first.peak > 0
    assert dit.peak == dit.denoise + dit.decode > dit.decode > 0


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe"])
def test_a_language_model_has_room_for_its_batchs_logits(tmp_path, model_type):
    tiny_config(model_type, vocab_size=100_000, architectures=["AnyForCausalLM"]).save_pretrained(tmp_path)
    assert counted(tmp_path, "ar").prefill > 64 * 100_000 * 4 > counted(tmp_path, "ar", max_batch=1).prefill


@pytest.mark.parametrize("meta_model", [None, object], ids=["gives none", "fails"])
def test_a_family_that_cannot_be_counted_has_no_figure(monkeypatch, meta_model):
    assert isinstance(counted(CHECKPOINT, "dit"), Activations)
    estimate = hunyuan_image3.estimate
    monkeypatch.setattr(hunyuan_image3, "estimate", lambda *given: replace(estimate(*given), meta_model=meta_model))
    with capture_logs() as logs:
        assert counted(CHECKPOINT, "dit") is None
    assert len(logs) == (meta_model is not None)
