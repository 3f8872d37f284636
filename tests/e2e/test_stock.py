"""Stock pipelines behind a gateway: the real CIFAR-10 weights, a tiny DDIM, and a tiny DDPM with two replicas."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from baton import Preview, Progress
from tests.support.cases import psnr, raises
from tests.support.processes import baton, metric, running, wait_for
from tests.support.stock import CIFAR, draw_stock, load_cifar, saved_stock
from tests.support.web import openai_client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stock")


@pytest.fixture(scope="module")
def ddim(folder):
    return saved_stock(folder / "ddim", "DDIMPipeline", "DDIMScheduler")


@pytest.fixture(scope="module")
def cifar():
    return load_cifar()


@pytest.fixture(scope="module")
def ddpm(folder):
    return saved_stock(folder / "ddpm")


@pytest.fixture(scope="module")
def stack(folder, ddim, ddpm):
    models = {"ddim": {"model": "./ddim"}, "cifar": {"model": CIFAR}}
    models["ddpm"] = {"model": "./ddpm", "stages": {"dit": {"replicas": 2}}}
    (folder / "stack.yaml").write_text(json.dumps({"version": 1, "models": models}))
    flags = ["--threads=1", "--http-port=0", "--metrics-port=0"]
    with running("serve", "--config", folder / "stack.yaml", *flags) as served:
        yield served


def picture(result):
    return result.images[0].to_pil()


def busy(client):
    return [replica for model in client.models() for replica in model.replicas if replica.running + replica.waiting]


def test_the_command_draws_diffusers_own_picture_from_the_hub(cifar, tmp_path):
    run = baton("generate", "--model", CIFAR, "--steps=6", "--seed=1", "-o", tmp_path / "x.png")
    assert (run.returncode, "warning" in run.stderr.lower()) == (0, False), run.stderr
    assert psnr(Image.open(tmp_path / "x.png"), draw_stock(cifar, 1, 6)) >= 50


def test_real_weights_draw_the_same_in_a_mixed_batch(stack, client, cifar):
    def passes(name):
        return sum(metric(record["port"], name, role="dit") for record in stack.records("serving metrics"))

    requests = [(1, 14), (2, 7), (3, 5)]
    before = passes("baton_batch_size_sum"), passes("baton_batch_size_count")
    first = client.stream(model="cifar", seed=1, steps=14)
    assert next(first) == Progress(1, 14)
    with ThreadPoolExecutor() as pool:
        later = pool.map(lambda pair: client.generate(model="cifar", seed=pair[0], steps=pair[1]), requests[1:])
        results = [list(first)[-1], *later]
    for (seed, steps), result in zip(requests, results, strict=True):
        assert psnr(picture(result), draw_stock(cifar, seed, steps)) >= 50
    assert passes("baton_batch_size_sum") - before[0] == 26 > passes("baton_batch_size_count") - before[1]


def test_it_describes_itself_and_keeps_the_pipelines_default_steps(client, ddim):
    model = client.models()[0]
    assert (model.pipeline, model.tasks, model.limits.sizes) == ("stock", ["image", "unconditional"], ["16x16"])
    assert model.replicas[0].dtype == "float32"
    *events, result = client.stream(seed=4, previews=1, size="1024x1024")
    assert (result.steps.total, result.notices) == (50, ["This model draws only 16x16."])
    assert [event.step for event in events if isinstance(event, Preview)] == [25]
    assert psnr(picture(result), draw_stock(ddim, 4, 50)) >= 50


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "a cat"},
        {"messages": [{"role": "user", "content": "a cat"}]},
        {"images": [b"a file"]},
        {"guidance": 2},
        {"negative_prompt": "fog"},
        {"max_tokens": 3},
        {"cache_backend": "sea_cache"},
        {"options": {"colour": 1}},
        {"outputs": "latents"},
        {"adapters": "ink"},
        {"additional_information": {"sigmas": [1]}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_it_would_ignore_is_refused(client, options):
    with raises("INVALID_ARGUMENT", field=next(iter(options))):
        client.generate(**options)


def test_openais_client_must_send_a_prompt_and_gets_a_notice(stack, ddim):
    with openai_client(stack) as api:
        answer = api.images.generate(prompt="a cat", extra_body={"seed": 1, "num_inference_steps": 3})
    assert "takes no prompt" in answer.notices[0]
    assert psnr(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))), draw_stock(ddim, 1, 3)) >= 50


def test_batches_and_load_tests_need_no_prompts(stack, tmp_path):
    (tmp_path / "seeds.jsonl").write_text('{"seed": 1}\n{"seed": 2}\n')
    shared = "--target", stack.address, "--steps=2", "--json"
    assert (
        json.loads(baton("generate", "--prompts", tmp_path / "seeds.jsonl", "-o", tmp_path, *shared).stdout)["done"]
        == 2
    )
    assert json.loads(baton("bench", "--requests=2", *shared).stdout)["failed"] == 0


def test_a_client_that_leaves_frees_the_worker_and_its_threads(stack, client):
    events = client.stream(steps=1000, n=16)
    next(events)
    worker = stack.worker_at(busy(client)[0].address)
    threads = worker.num_threads()
    events.close()
    wait_for(lambda: not busy(client) and worker.num_threads() <= threads - 16, seconds=10)


def test_a_request_outlives_its_worker(stack, client, ddpm):
    events = client.stream(model="ddpm", seed=5, steps=200)
    seen = [next(events)]
    stack.worker_at(busy(client)[0].address).kill()
    *seen, result = *seen, *events
    steps = [event.step for event in seen]
    assert (result.retries, steps) == (1, sorted(set(steps)))
    assert psnr(picture(result), draw_stock(ddpm, 5, 200)) >= 50


def test_it_is_refused_more_ranks(folder, ddim):
    run = baton("serve", folder / "ddim", "--dry-run", "--guidance-parallel=2")
    assert (run.returncode, "runs a denoise step on one rank" in run.stderr) == (1, True)


def test_a_pipeline_with_no_prompt_is_calibrated(stack, tmp_path):
    run = baton("calibrate", "ddim", "--target", stack.address, "--cache-backend=all", "--steps=8", "-o", tmp_path)
    assert run.returncode == 0, run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibration.png", "step_cache.json"]


@pytest.mark.parametrize("flag", ["--compile", "--vae-tile=64", "--no-cache"])
def test_a_setting_that_would_do_nothing_is_refused(folder, ddim, flag):
    run = baton("serve", folder / "ddim", "--port=0", flag)
    assert (run.returncode, "would do nothing" in run.stderr) == (1, True)
