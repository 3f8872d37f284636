"""The reference cases through a gateway and its workers, of one, two and four ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from PIL import Image
from transformers import PreTrainedTokenizerFast

from baton import Client
from tests.support import cases
from tests.support.cases import CASES, CHECKPOINT, psnr
from tests.support.processes import baton, running

ALIASES = {"pretrain-template": "pretrain-template", "distilled": "distilled", "text": "text", "describe": "text"}
TWO_TO_FOUR = {"instruct": {"ar": 2, "dit": 4}}
FOUR_TO_TWO = {"pretrain-template": {"ar": 4, "dit": 2}, "dit-only": {"dit": 2}}


def serve(folder, degrees, variants=()):
    models = {
        "instruct": {"model": str(CHECKPOINT)},
        "text": {"model": str(CHECKPOINT), "pipeline": "hunyuan_image3_ar"},
        "dit-only": {"model": str(CHECKPOINT), "pipeline": "hunyuan_image3_dit"},
        **{name: {"model": str(cases.checkpoint_for(name, folder / name))} for name in variants},
    }
    for alias, stages in degrees.items():
        models[alias]["stages"] = {stage: {"tensor_parallel": degree} for stage, degree in stages.items()}
    (folder / "stack.yaml").write_text(yaml.safe_dump({"version": 1, "models": models}, sort_keys=False))
    return running("serve", "--config", folder / "stack.yaml", "--dtype", "float32")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("reference"), TWO_TO_FOUR) as served:
        yield served.address


def check(name, token_ids, prompt_tokens, pictures):
    expected = CASES[name]["expected"]
    assert token_ids == expected.get("appended_ids", [])
    assert prompt_tokens == len(expected.get("prompt_ids") or expected["prefix_ids"][0])
    assert len(pictures) == ("width" in expected)
    for picture in pictures:
        assert psnr(picture, cases.picture_of(name)) >= 60


@pytest.mark.slow
def test_all_the_cases_at_once(tmp_path):
    with (
        serve(tmp_path, TWO_TO_FOUR | FOUR_TO_TWO, ("pretrain-template", "distilled")) as served,
        Client(served.address) as client,
        ThreadPoolExecutor(len(CASES)) as pool,
    ):
        results = pool.map(lambda name: client.generate(model=ALIASES.get(name), **cases.options_for(name)), CASES)
        for name, result in zip(CASES, results, strict=True):
            check(name, result.token_ids, result.usage.prompt_tokens, [image.to_pil() for image in result.images])
        edit = client.generate(model="dit-only", **cases.options_for("edit-two-images"))
        check("edit-two-images", edit.token_ids, edit.usage.prompt_tokens, [edit.images[0].to_pil()])


@pytest.mark.parametrize(
    ("name", "alias"), [("think-auto", "instruct"), ("edit-two-images", "dit-only"), ("describe", "text")]
)
def test_each_pipeline_from_the_command_line(address, tmp_path, name, alias):
    options = cases.options_for(name)
    flags = [f"--{key}={value}" for key, value in options.items() if key not in ("prompt", "images")]
    flags += [f"--image={path}" for path in options.get("images", [])]
    run = baton("generate", options["prompt"], *flags, "--target", address, "--model", alias, "--json", cwd=tmp_path)
    result = json.loads(run.stdout)
    check(
        name,
        result["token_ids"],
        result["usage"]["prompt_tokens"],
        [Image.open(tmp_path / p) for p in result["images"]],
    )
    assert result["usage"]["completion_tokens"] == len(result["token_ids"])
    assert result["steps"] == {"total": options.get("steps", 0), "computed": options.get("steps", 0), "redone": 0}
    decoded = PreTrainedTokenizerFast.from_pretrained(CHECKPOINT).backend_tokenizer.decode(result["token_ids"], False)
    assert result["text"] == decoded.replace("</think><recaption>", "\n\n").split("</recaption>")[0].removesuffix(
        "<|endoftext|>"
    )
