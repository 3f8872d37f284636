"""The bundled model, and the commands that a new user tries first."""

import json
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from baton import Client
from baton.cli.sample_prompts import prompt_for as bench_prompt
from baton.config.checkpoint import MINIATURE
from miniature import language, scenes
from miniature.score import MODES, edit_and_ask, prompt_for, recognise
from tests.support.cases import ROOT, psnr
from tests.support.processes import baton


@pytest.fixture
def address(miniature):
    return miniature.address


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected


@pytest.fixture
def font():
    try:
        scenes.emoji_font()
    except OSError as error:
        pytest.skip(f"the scorer {error}")


@pytest.mark.usefixtures("font")
@pytest.mark.slow
def test_it_draws_what_was_asked_for(client):
    subjects = scenes.HELD_OUT + scenes.SEEN[::7]
    with ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(client.generate, prompt_for(s), mode=MODES[i % 3], seed=i) for i, s in enumerate(subjects)]
    results = [call.result() for call in calls]
    assert not any(result.notices for result in results)
    right = sum(recognise(r.images[0].to_pil()) == subject for r, subject in zip(results, subjects, strict=True))
    assert right >= 0.97 * len(subjects)


@pytest.mark.usefixtures("font")
@pytest.mark.slow
def test_it_edits_a_picture_and_says_what_it_shows(client):
    rng = random.Random(0)
    pictures = {s: scenes.render(s, scenes.random_shape(rng), rng, scenes.ANYWHERE) for s in scenes.SUBJECTS[::5]}
    assert min(edit_and_ask(client, pictures, rng)) >= 0.85 * len(pictures)


@pytest.mark.usefixtures("font")
def test_the_readmes_edit_and_question(address, tmp_path):
    def generate(*arguments):
        return baton("generate", *arguments, "--target", address, "--seed=0", cwd=tmp_path)

    generate("a fox in the snow", "-o", "fox.png")
    assert "hint" not in generate("make it night", "--image", "fox.png", "-o", "night.png").stderr
    assert recognise(Image.open(tmp_path / "night.png")) == ("fox", "night")
    answer = generate("What is this?", "--image", "night.png", "--model", "text")
    assert answer.stdout == f"{language.caption(scenes.Subject('fox', 'night'))}\n"


@pytest.mark.usefixtures("font")
def test_bfloat16_draws_the_same_picture(client, tmp_path):
    baton("generate", "an owl at night", "--dtype=bfloat16", "--seed=3", "--steps=20", "-o", tmp_path / "owl.png")
    picture = Image.open(tmp_path / "owl.png")
    assert recognise(picture) == ("owl", "night")
    assert psnr(picture, client.generate("an owl at night", seed=3, steps=20).images[0].to_pil()) >= 30


@pytest.mark.parametrize(
    ("prompt", "size"),
    [
        ("A Fox in the SNOW!", (64, 64)),
        ("a wide picture of a fox in the snow", (96, 64)),
        ("a fox in the snow, tall", (64, 96)),
    ],
)
def test_it_thinks_rewrites_and_picks_a_ratio(client, prompt, size):
    result = client.generate(prompt, mode="think", steps=1, temperature=0)
    thought, caption = result.text.split("\n\n")
    assert "fox" in thought
    assert caption == language.caption(scenes.Subject("fox", "snow"))
    assert result.images[0].to_pil().size == size


def test_generate_streams_and_hints(address, tmp_path):
    run = baton("generate", "a [bold]dragon\x1b[2J and a cat", "--target", address, "-o", tmp_path / "cat.JPG")
    assert run.stdout == f"{tmp_path / 'cat.JPG'}\n"
    assert re.search(r"hint: .*dragon.*octopus.*sunset.*\ncaption: .*\ndrawing .* 50/50", run.stderr)
    assert Image.open(tmp_path / "cat.JPG").format == "JPEG"


def test_generate_does_not_write_over_an_earlier_picture(address, tmp_path):
    names = [
        baton("generate", "a cat", "--seed=5", "--steps=1", "--target", address, cwd=tmp_path).stdout for _ in range(2)
    ]
    assert names == ["baton-5.png\n", "baton-5-2.png\n"]


def test_bench(address):
    report = json.loads(
        baton("bench", "--target", address, "--requests=6", "--concurrency=3", "--steps=2", "--json").stdout
    )
    assert report["failed"] == 0
    assert report["tokens_per_s"] > 5 * report["requests_per_s"] > 0
    assert 0 < report["latency_s"]["p50"] <= report["latency_s"]["p99"]
    failing = baton("bench", "--target", address, "--requests=2", "--steps=0", "--json")
    assert (failing.returncode, json.loads(failing.stdout)["failed"]) == (1, 2)
    assert len({bench_prompt(number) for number in range(500)}) == 500


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_works_installed_outside_the_checkout(tmp_path, source, monkeypatch):
    def run(*command, cwd=tmp_path):
        return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)

    monkeypatch.delenv("PYTHONPATH", raising=False)  # it may lead to the checkout
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    left_out = shutil.ignore_patterns(".venv", ".git", ".*_cache", "build", "node_modules", "tests")
    shutil.copytree(ROOT, copy, ignore=left_out)
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # Dependencies come from this environment's folder. Its link to the checkout, a .pth file, is not followed.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip, python = (environment / "bin/python", "-m", "pip"), environment / "bin/python"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", copy)
        [package] = tmp_path.glob("*.whl")
        assert sum(entry.file_size for entry in zipfile.ZipFile(package).infolist()) < 15e6
    else:
        run("git", "init", "-q", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "copy", cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(copy)
    assert run(python, "-c", "import baton; print(baton.__file__)").startswith(str(environment))
    run(environment / "bin/baton", "generate", "a cat", "-o", "cat.png")
    assert Image.open(tmp_path / "cat.png").size == (64, 64)


def test_status_shows_each_workers_back_ends(miniature):
    table = baton("status", "--target", miniature.address).stdout
    assert re.search(r"ar .* ready +attention: plain, decode graphs: plain, .*sampling: plain", table)
    assert re.search(r"dit .* ready +dense attention: plain", table)
    [ar, _] = json.loads(baton("status", "--target", miniature.address, "--json").stdout)["models"][0]["replicas"]
    assert ar["backends"]["attention"] == "plain"


@pytest.mark.parametrize("change", [{"steps": 10}, {"guidance": 1.5}, {"shift": 1.5}], ids=str)
def test_a_calibration_gives_way_to_the_backends_defaults_where_it_does_not_hold(miniature, change):
    request = {"prompt": "a fox in the snow", "mode": "direct", "size": "64x64", "seed": 1} | change
    with Client(miniature.address) as client:
        chosen = client.generate(**request, cache_backend="cache_dit")
        defaults = client.generate(**request, cache_backend="cache_dit", cache_config={"Fn_compute_blocks": 1})
    assert "so it has its defaults here" in chosen.notices[0]
    assert (chosen.step_cache.computed, chosen.images) == (defaults.step_cache.computed, defaults.images)


def test_a_calibration_holds_when_a_request_spells_the_default_guidance(miniature):
    guidance = json.loads((MINIATURE / "generation_config.json").read_text())["diff_guidance_scale"]
    with Client(miniature.address) as client:
        result = client.generate("a fox in the snow", mode="direct", guidance=guidance, cache_backend="sea_cache")
    assert (result.notices, result.steps.computed < 15) == ([], True)
