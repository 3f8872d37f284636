"""The families in diffusers' layout behind one gateway. Qwen-Image has SmolLM2 in front, and two DiT replicas."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton import Preview, Progress, TextDelta
from baton.config.step_caches import CONFIGS
from tests.support.cases import ROOT, psnr, raises
from tests.support.causal_lms import SMOL
from tests.support.glm_edits import edit, photo
from tests.support.pipelines import FAMILIES, cases_for, draw, save_lora
from tests.support.processes import baton, running

CAT = {"prompt": "a cat", "seed": 1, "size": "64x64", "steps": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("diffusers")


@pytest.fixture(scope="module")
def tuned(folder):
    return save_lora("flux", folder)


@pytest.fixture(scope="module")
def example():
    [entry] = yaml.safe_load((ROOT / "deploy/rewriting.yaml").read_text())["models"].values()
    return entry


@pytest.fixture(scope="module")
def stack(pipelines, folder, tuned, example):
    models = {name: {"model": str(pipelines(name)[1])} for name in FAMILIES}
    models["flux"]["adapters"] = {"ink": "lora"}
    models["qwen_image"] = example | models["qwen_image"]
    (folder / "stack.yaml").write_text(yaml.safe_dump({"version": 1, "models": models}))
    with running("serve", "--config", folder / "stack.yaml", "--dtype=float32", "--failover-wait=120") as served:
        yield served


def picture(result):
    return result.images[0].to_pil()


def replicas(client, model, stage):
    return [r for entry in client.models() if entry.alias == model for r in entry.replicas if r.stage == stage]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "glm_image")) for name in FAMILIES]
)
def test_it_draws_what_diffusers_does_alone_and_all_at_once(client, pipelines, name):
    def generate(case):
        return client.generate(**case, model=name, mode="direct")

    cases = cases_for(name)
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(generate, cases))
    for case, result in zip(cases, together, strict=True):
        assert psnr(picture(result), wanted := draw(pipelines(name)[0], **case)) >= 50
        assert (result.text, result.finish_reason, result.notices) == ("", "stop", [])
    *events, again = client.stream(**case, model=name, mode="direct", previews=2)
    assert psnr(picture(again), wanted) >= 50
    assert result.usage.cached_tokens < again.usage.prompt_tokens - 1 <= again.usage.cached_tokens
    assert [event.step for event in events if isinstance(event, Preview)][-1:] == [4]


def test_glm_image_edits_as_diffusers_does(client, pipelines):
    request = CAT | {"images": [photo(128, 96), photo(64, 64, 1)]}
    wanted, tokens = edit(pipelines("glm_image")[0], **request | {"size": "128x96"})
    first, again = (client.generate(**request | {"size": None}, model="glm_image") for _ in range(2))
    for result in (first, again):
        assert (result.token_ids, result.usage.image_tokens, result.notices) == (tokens, 12 + 4, [])
        assert psnr(picture(result), wanted) >= 50
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, again.usage.prompt_tokens - 1)
    with raises("INVALID_ARGUMENT", "its tasks are image, edit", field="strength"):
        client.generate(**CAT, model="glm_image", images=[photo(64, 64)], strength=0.5)


def test_one_encoding_serves_both_dit_replicas_and_no_other_salt(client):
    request = CAT | {"prompt": "an owl", "model": "qwen_image", "mode": "direct"}
    results = [client.generate(**request, data_parallel_rank=rank) for rank in (0, 1)]
    assert [(r.timings.stages[-1].replica, bool(r.usage.cached_tokens)) for r in results] == [(0, False), (1, True)]
    assert not client.generate(**request, cache_salt="mine").usage.cached_tokens


def test_a_lora_reaches_the_encoder_and_the_dit(client, tuned):
    plain = client.generate(**CAT, model="flux")  # its hidden states must not be reused
    inked = client.generate(**CAT, model="flux", adapters="ink")
    assert psnr(picture(inked), draw(tuned, **CAT)) >= 50 > 10 + psnr(picture(inked), picture(plain))


def test_a_language_model_rewrites_the_prompt(client, pipelines, example):
    system = example["pipeline"]["stages"][0]["system"]
    turns = [{"role": "system", "content": system}, {"role": "user", "content": "a cat"}]
    tokenizer, writer = (
        AutoTokenizer.from_pretrained(SMOL),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
    )
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = writer.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    *events, result = client.stream(**CAT, model="qwen_image", max_tokens=8, temperature=0)
    assert (result.token_ids, result.text) == (ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True))
    assert {event.part for event in events if isinstance(event, TextDelta)} == {"caption"}
    assert [stage.stage for stage in result.timings.stages] == ["writer", "encoder", "dit"]
    assert psnr(picture(result), draw(pipelines("qwen_image")[0], **CAT | {"prompt": result.text.strip()})) >= 50
    with raises("INVALID_ARGUMENT", field="size"):  # before a word is written
        next(client.stream("a cat", model="qwen_image", size="8000x8000"))
    with raises("INVALID_ARGUMENT", field="max_tokens"):
        client.generate(**CAT, model="qwen_image", mode="direct", max_tokens=8)


@pytest.mark.slow
def test_calibration_fits_all_five_caches(stack, tmp_path):
    (tmp_path / "prompts").write_text("a cat\n")
    flags = ["--cache-backend=all", "--steps=8", "--size=32x32", "--psnr=30", "--prompts", tmp_path / "prompts"]
    run = baton("calibrate", "z_image", "--target", stack.address, *flags, "-o", tmp_path)
    assert run.returncode == 0, run.stderr
    for backend in CONFIGS:
        trials = json.loads((tmp_path / f"{backend}.json").read_text())["trials"]
        assert min(trial["computed"] for trial in trials) < 8


@pytest.mark.parametrize(
    ("name", "stage", "during", "options"),
    [
        ("qwen_image", "dit", Progress, {"max_tokens": 4, "steps": 120}),
        pytest.param("glm_image", "ar", TextDelta, {"size": "256x256"}, marks=pytest.mark.slow),
    ],
)
def test_a_request_outlives_its_worker(stack, client, name, stage, during, options):
    request = CAT | {"model": name} | options
    twin, events = client.generate(**request), client.stream(**request)
    next(event for event in events if isinstance(event, during))
    candidates = replicas(client, name, stage)
    stack.worker_at(max(candidates, key=lambda replica: replica.running + replica.waiting).address).kill()
    result = list(events)[-1]
    assert (result.retries, result.token_ids) == (1, twin.token_ids)
    assert psnr(picture(result), picture(twin)) >= 50
