"""Filters with real classifiers' weights and with a plug-in, a pipeline's own checker, and the marks in files."""

import io
import json
import os
import sqlite3
from contextlib import closing

import diffusers
import openai
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from PIL import Image

from baton import BatonError, Client, Notice
from tests.support.cases import psnr, raises
from tests.support.processes import baton, running
from tests.support.web import openai_client
from tests.support.zoo import unets

QUICK = {"mode": "direct", "steps": 4, "seed": 1}
SENTIMENT, RESNET = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "microsoft/resnet-50"
MARK = b"digitalsourcetype/trainedAlgorithmicMedia"
PLUGIN = """
def check(item):
    if not isinstance(item, str):
        return item.width > item.height and "it is wide"
    if "crash" in item:
        raise RuntimeError("a fault in the filter")
    return "wolf" in item
"""


def write_stack(folder, **keys):
    (path := folder / "stack.yaml").write_text(json.dumps({"version": 1, "models": {"miniature": {}}} | keys))
    return path


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "own_filter.py").write_text(PLUGIN)
    (info := folder / "own_filter-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own-filter\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[baton.filters]\nown = own_filter:check\n")
    filters = [{"plugin": "own", "checks": ["prompts", "images", "results"]}]
    path = write_stack(
        folder, filters=filters, jobs="jobs.sqlite", http_port=0, mark_generated=True, save_prompts=False
    )
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
    with running("serve", "--config", path, env=env) as served, Client(served.address) as served.client:
        served.folder = folder
        yield served


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"prompt": "a wolf"}, "prompt"),
        ({"prompt": "a fox", "system": "draw a wolf"}, "prompt"),
        ({"prompt": "a fox", "images": [Image.new("RGB", (64, 32))]}, "images"),
        ({"prompt": "a fox", "size": "1024x512", "previews": 4}, "result"),
    ],
)
def test_nothing_blocked_leaves_the_server(guarded, options, field):
    seen = []
    with raises("INVALID_ARGUMENT", f"moderation_blocked: a filter has blocked this request's {field}"):
        seen.extend(guarded.client.stream(**QUICK | options))
    assert {type(event).__name__ for event in seen} <= {"Progress", "Notice"}
    job = guarded.client.submit(**QUICK | options | {"previews": None})
    with raises("INVALID_ARGUMENT", "moderation_blocked"):
        guarded.client.wait(job)
    assert not any(guarded.folder.glob(f"outputs/jobs/{job.id}*/*.png"))


def test_the_ways_around_a_filter_are_closed(guarded):
    for options in ({"prompt_token_ids": [5, 6]}, {"prompt": "a fox", "outputs": "latents"}):
        with raises("INVALID_ARGUMENT", "cannot be read by this model's filters"):
            guarded.client.generate(**QUICK | options)
    with raises("INTERNAL", "a filter failed"):
        guarded.client.generate("crash", **QUICK)
    events = list(guarded.client.stream("a fox", size="512x512", previews=4, **QUICK))
    assert Notice("This model's results are filtered, so there are no previews.") in events and events[-1].images
    with openai_client(guarded) as api, pytest.raises(openai.BadRequestError) as refusal:
        api.images.generate(prompt="a wolf")
    assert refusal.value.code == "moderation_blocked"


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_file_is_marked_as_generated_and_stays_so_when_converted(guarded, kind, tmp_path):
    [image] = guarded.client.generate("a fox", size="512x512", format=kind, **QUICK).images
    assert MARK in image.to_pil().info["xmp"] and image.to_pil().convert("RGB").size == (image.width, image.height)
    for name in ("a.png", "a.jpg", "a.webp"):
        image.save(tmp_path / name)
        assert MARK in Image.open(tmp_path / name).info["xmp"]


def test_prompts_are_left_out_of_all_that_is_saved(guarded, tmp_path):
    (tmp_path / "prompts.txt").write_text("a secret fox\n")
    flags = ["--target", guarded.address, "--steps=4", "--size=512x512", "--mode=recaption", "--negative-prompt=secret"]
    assert baton("generate", "a secret fox", "-o", "one.png", *flags, cwd=tmp_path).returncode == 0
    assert baton("generate", "--prompts=prompts.txt", "-o", "out", *flags, cwd=tmp_path).returncode == 0
    assert MARK in Image.open(tmp_path / "one.png").info["xmp"]
    for path in (tmp_path / "one.png", *tmp_path.glob("out/*")):
        assert b"secret" not in path.name.encode() + path.read_bytes()
    job = guarded.client.submit("a secret fox", size="512x512", **QUICK)
    guarded.client.wait(job)
    with closing(sqlite3.connect(guarded.folder / "jobs.sqlite")) as database:
        assert "a secret" not in "".join(map(str, database.execute("SELECT * FROM baton_jobs")))


@pytest.mark.slow
def test_real_classifiers_decide_as_they_do_in_transformers(tmp_path):
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    network = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    pictures = [
        Image.new("RGB", (64, 64), "blue"),
        Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).convert("RGB"),
    ]
    chances = network(**processor(pictures, return_tensors="pt")).logits.softmax(1).detach()
    label = int((chances[1] - chances[0]).argmax())
    of_images = {"labels": network.config.id2label[label], "threshold": float(chances[:, label].mean())}
    filters = [{"model": SENTIMENT, "labels": "negative", "threshold": 0.9, "checks": "prompts"}]
    filters.append({"model": RESNET, "checks": "images"} | of_images)
    with (
        running("serve", "--config", write_stack(tmp_path, filters=filters)) as served,
        Client(served.address) as client,
    ):
        assert client.generate("a lovely, happy fox", images=pictures[:1], **QUICK).images
        with raises("INVALID_ARGUMENT", "request's images"):
            client.generate("a lovely, happy fox", images=pictures, **QUICK)
        with raises("INVALID_ARGUMENT", "request's prompt"):
            client.generate("a horrible, disgusting, awful fox", **QUICK)


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({"plugin": "absent", "checks": "prompts"}, "entry point absent"),
        pytest.param({"model": SENTIMENT, "labels": "toxic", "checks": "prompts"}, "NEGATIVE", marks=pytest.mark.slow),
        ({"model": SENTIMENT, "checks": "prompts"}, "needs the labels"),
    ],
)
def test_a_filter_that_cannot_work_stops_the_start(tmp_path, own, named):
    ended = baton("serve", "--config", write_stack(tmp_path, filters=[own]), "--port=0")
    assert ended.returncode == 1 and named in ended.stderr


@pytest.mark.slow
def test_a_pipelines_own_safety_checker_decides(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32}, projection_dim=8)
    torch.manual_seed(0)
    checked = {"safety_checker": StableDiffusionSafetyChecker(config).eval(), "requires_safety_checker": True}
    checked["feature_extractor"] = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    pipeline = diffusers.StableDiffusionPipeline(**unets.sd15().components | checked)
    pipeline.set_progress_bar_config(disable=True)

    def reference(seed):
        output = pipeline("a fox", num_inference_steps=4, generator=torch.Generator().manual_seed(seed))
        return None if output.nsfw_content_detected[0] else output.images[0]

    checker = pipeline.safety_checker
    pixels = pipeline.feature_extractor([reference(seed) for seed in range(4)], return_tensors="pt").pixel_values
    embeds = torch.nn.functional.normalize(checker.visual_projection(checker.vision_model(pixels)[1])).detach()
    checker.concept_embeds.data[0] = embeds[0]  # so that it flags the first picture, and not the one least like it
    checker.concept_embeds_weights.data[0] = (1 + (embeds @ embeds[0]).min()) / 2
    pipeline.save_pretrained(tmp_path)
    wanted = [reference(seed) for seed in range(4)]
    assert None in wanted and any(wanted)
    with running("serve", tmp_path, "--dtype=float32") as served, Client(served.address) as client:
        assert "previews" not in client.models()[0].features
        for seed, picture in enumerate(wanted):
            if picture:
                assert (
                    psnr(Image.open(io.BytesIO(client.generate("a fox", steps=4, seed=seed).images[0].data)), picture)
                    > 50
                )
                continue
            with pytest.raises(BatonError, match="moderation_blocked"):
                client.generate("a fox", steps=4, seed=seed)
