"""Step caches, image options and admission, through the served miniature."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from baton import AsyncClient, BatonError, Client, Preview, SeaCacheConfig
from baton.config.checkpoint import MINIATURE
from baton.config.step_caches import CONFIGS
from tests.support.cases import edit_json, psnr, raises
from tests.support.processes import baton, running

FOX = {"prompt": "a fox in the snow", "seed": 1}


@pytest.fixture(scope="module")
def address():
    with running("serve", "--dtype", "float32") as served:
        yield served.address


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected


def picture(result, index=0):
    return result.images[index].to_pil()


def test_every_backend_runs_by_name_the_same_alone_and_in_a_mixed_batch(client):
    requests = [FOX | {"cache_backend": name} for name in ("none", *CONFIGS)]
    alone = [client.generate(**request) for request in requests]
    others = [FOX | {"steps": 9, "guidance": 1}, {"prompt": "a wide whale", "cache_backend": "sea_cache", "steps": 33}]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda request: client.generate(**request), requests + others))
    plain, *cached = alone
    assert (plain.step_cache, plain.steps.computed) == (None, 50)
    for name, result in zip(CONFIGS, cached, strict=True):
        assert (result.step_cache.backend, result.notices) == (name, [])
        assert result.steps.computed == pytest.approx(sum(result.step_cache.computed))
        assert result.steps.computed <= 25
        assert psnr(picture(result), picture(plain)) >= 35
    for one, other in zip(alone, together, strict=False):
        assert one.step_cache == other.step_cache
        assert psnr(picture(one), picture(other)) >= 45
    assert "calibrated at 50 steps" in together[-1].notices[0]


def test_a_configuration_is_a_mapping_or_a_typed_object_over_the_backends_defaults(client):
    typed = client.generate(**FOX, cache_config=SeaCacheConfig(sea_threshold=99, num_inference_steps=8))
    mapping = client.generate(**FOX, cache_backend=" Sea_Cache", cache_config={"sea_threshold": 99}, steps=8)
    assert typed.step_cache.computed == mapping.step_cache.computed == [1, 0, 0, 1, 0, 0, 1, 1]
    for spelling in ("stepcache", "step_cache_dit"):
        assert client.generate(**FOX, cache_backend=spelling, steps=2).step_cache.backend == "step_cache"
    fitted = client.generate(**FOX, cache_backend="mag_cache", cache_config={"mag_threshold": 99}, steps=8)
    assert fitted.step_cache.computed == [1, 0, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"cache_backend": "deep"}, "cache_backend", "cache_dit, tea_cache, mag_cache, sea_cache, step_cache and none"),
        ({"cache_backend": "sea_cache", "cache_config": {"tau": 1}}, "cache_config", "no key 'tau'.*sea_power_exp"),
        ({"cache_backend": "sea_cache", "cache_config": {"rel_l1_thresh": 1}}, "cache_config", "it is tea_cache's"),
        ({"cache_backend": "sea_cache", "cache_config": {"sea_threshold": -1}}, "cache_config", "sea_threshold"),
        ({"cache_backend": "sea_cache", "cache_config": {"sea_threshold": np.nan}}, "cache_config", "not finite"),
        ({"cache_backend": "mag_cache", "cache_config": {"mag_ratios": [1] * 9999}}, "cache_config", "the limit"),
        ({"cache_backend": "cache_dit", "cache_config": {"Fn_compute_blocks": 5}}, "cache_config", "5 blocks"),
        ({"cache_backend": "cache_dit", "cache_config": {"taylorseer_order": 2}}, "cache_config", "enable_taylorseer"),
        (
            {"cache_backend": "tea_cache", "cache_config": {"tea_calibrate": True, "rel_l1_thresh": 1}},
            "cache_config",
            "nothing",
        ),
        ({"cache_backend": "stepcache", "cache_config": {"velocity_skip_countdowns": [1]}}, "cache_config", "equally"),
        ({"cache_backend": "tea_cache", "cache_config": SeaCacheConfig()}, "cache_config", "is for sea_cache"),
        ({"cache_config": {"sea_threshold": 1}}, "cache_config", "without a cache_backend"),
        ({"n": 0}, "n", "1 to 16"),
        ({"format": "gif"}, "format", "png, jpeg, webp"),
        ({"quality": 50}, "quality", "jpeg and webp"),
        ({"previews": 101}, "previews", "0 to 100"),
        ({"negative_prompt": "snow", "guidance": 1}, "negative_prompt", "above 1"),
        ({"negative_prompt": "snow " * 3000}, "negative_prompt", "room for"),
    ],
)
def test_a_bad_option_is_named(client, options, field, words):
    with raises("INVALID_ARGUMENT", words, field):
        client.generate(**FOX, **options)


def test_several_images_share_the_text_and_count_the_seed_up(client):
    options = {"prompt": "a frog at night", "temperature": 0, "steps": 8}
    several = client.generate(**options, seed=2**64 - 2, n=9)
    assert several.usage.completion_tokens == client.generate(**options, seed=0).usage.completion_tokens
    assert len({image.data for image in several.images}) == 9
    for index, seed in ((0, 2**64 - 2), (8, 6)):
        assert psnr(picture(several, index), picture(client.generate(**options, seed=seed))) >= 45


@pytest.mark.parametrize("kind", ["jpeg", "WebP"])
def test_formats_and_their_quality(client, kind):
    exact = picture(client.generate(**FOX, steps=4))
    rough, fine = (client.generate(**FOX, steps=4, format=kind, quality=quality).images[0] for quality in (10, None))
    assert (fine.mime_type, fine.to_pil().format) == (f"image/{kind.lower()}", kind.upper())
    assert len(rough.data) < len(fine.data)
    assert psnr(rough.to_pil(), exact) + 3 < psnr(fine.to_pil(), exact)


def test_previews_sharpen_and_leave_the_image_as_it_is(client):
    *events, result = client.stream(**FOX, steps=100, previews=3)
    previews = [event for event in events if isinstance(event, Preview)]
    assert [(preview.index, preview.step) for preview in previews] == [(0, 25), (0, 50), (0, 75)]
    first, *_, last = (psnr(preview.image.to_pil(), picture(result)) for preview in previews)
    assert first < last > 25
    assert result.images == client.generate(**FOX, steps=100).images


def test_a_negative_prompt_steers_away(client):
    def brightness(**options):
        results = client.generate("a cat", mode="direct", size="64x64", seed=0, n=12, steps=10, **options)
        return np.mean([np.asarray(image.to_pil()).mean() for image in results.images])

    assert brightness(negative_prompt="a cat in the snow") + 20 < brightness(negative_prompt="a cat at night")


def test_generate_takes_the_new_options(address, tmp_path):
    shared = ("generate", "a cat", "--target", address, "--seed=1", "--steps=8")
    run = baton(*shared, "-n", 2, "--quality=50", "-o", "cat.webp", "--json", cwd=tmp_path)
    assert json.loads(run.stdout)["images"] == ["cat-1.webp", "cat-2.webp"]
    assert Image.open(tmp_path / "cat-2.webp").format == "WEBP"
    cache = ("--cache-backend", "sea_cache", "--cache-config", '{"sea_threshold": 99}')
    run = baton(*shared, *cache, "--format=jpg", cwd=tmp_path)
    assert (run.stdout, "4 of 8 steps computed" in run.stderr) == ("baton-1.jpeg\n", True)
    assert "--cache-config: must be a JSON object" in baton(*shared, "--cache-config", "{x").stderr


def test_the_servers_default_holds_until_a_request_overrides_it():
    default = ("--cache-backend", "sea_cache", "--cache-config", '{"sea_threshold": 99}')
    with running("serve", *default) as served, Client(served.address) as client:
        results = [
            client.generate(**FOX, steps=10, **options)
            for options in (
                {},
                {"cache_config": {"sea_max_consecutive_cached": 0}},
                {"cache_backend": "none"},
                {"cache_backend": "stepcache", "cache_config": {"step_cache_dit_enabled": False}},
            )
        ]
    assert [result.steps.computed for result in results] == [4, 2, 10, 10]


@pytest.mark.slow
def test_calibration_belongs_to_the_weights_that_it_was_made_on(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    tuned = shutil.copytree(MINIATURE, tmp_path / "tuned")
    for shard in tuned.glob("*.safetensors"):
        save_file({key: 1.01 * w if "time_embed." in key else w.clone() for key, w in load_file(shard).items()}, shard)
    edit_json(tuned / "generation_config.json", {"diff_infer_steps": 12})
    with running("serve", tuned) as served, Client(served.address) as client:
        with raises("FAILED_PRECONDITION", "another model's.*baton calibrate MODEL --cache-backend tea_cache"):
            client.generate(**FOX, cache_backend="tea_cache")
        assert "sea_cache is not calibrated" in client.generate(**FOX, cache_backend="sea_cache").notices[0]
        (prompts := tmp_path / "prompts.txt").write_bytes("\ufeffa cat\r\n\r\na frog at night\r\n".encode())
        flags = ("--cache-backend", "tea_cache", "--cache-backend", "mag_cache", "--prompts", prompts, "--psnr", 25)
        run = baton("calibrate", "--target", served.address, *flags)
    *files, plot = run.stdout.split()
    assert "drawing 2 pictures" in run.stderr
    assert Image.open(plot).size == (880, 550)

    shutil.rmtree(tuned / "calibration")
    with running("serve", tuned, "--cache-backend", "tea_cache") as served, Client(served.address) as client:
        results = [client.generate(**FOX), client.generate(**FOX, cache_backend="mag_cache")]
    for file, result in zip(files, results, strict=True):
        with open(file) as opened:
            stored = json.load(opened)
        [chosen] = [trial for trial in stored["trials"] if trial["config"] == stored["recommended"]]
        assert chosen["psnr"] >= 25
        assert result.steps.computed == chosen["computed"] < 12

    shutil.rmtree(tmp_path / "data")
    assert "it has no calibration; run `baton calibrate" in baton("serve", tuned, "--cache-backend=mag_cache").stderr


@pytest.mark.slow
def test_a_flood_is_served_within_the_memory_or_refused_up_front():
    """The memory holds about four requests, so the AR stage may not run further ahead than that."""

    async def one(client, seed):
        events = []
        try:
            async for event in client.stream("a cat", seed=seed, steps=3, max_tokens=20):
                events.append(event)
        except BatonError as error:
            return error.code.name, len(events)
        return "OK", len(events[-1].images)

    async def flood(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(*(one(client, seed) for seed in range(128)))

    limits = ("--request-memory", "2MiB", "--max-queue", 50, "--dtype", "float32")
    with running("serve", *limits) as served, Client(served.address) as client:
        endings = asyncio.run(flood(served.address))
        assert set(endings) == {("OK", 1), ("RESOURCE_EXHAUSTED", 0)}
        assert endings.count(("OK", 1)) >= 58
        started_in_ar, most = set(), 0
        for record in served.records("request ended"):
            if record["code"] == "OK" and record["service"] != "gateway":
                (started_in_ar.add if record["service"] == "ar" else started_in_ar.discard)(record["request_id"])
                most = max(most, len(started_in_ar))
        assert 1 < most <= 8
        with raises("INVALID_ARGUMENT", "request_memory"):
            client.generate("a cat", n=16, cache_backend="cache_dit")


def test_a_large_image_is_decoded_in_tiles(client):
    options = {"prompt": "a wide whale by the sea", "seed": 0, "steps": 10}
    with running("serve", "--dtype", "float32", "--vae-tile", 64) as served, Client(served.address) as tiling:
        tiled, square = tiling.generate(**options), tiling.generate(**FOX, steps=2)
    assert 20 < psnr(picture(tiled), picture(client.generate(**options))) < 60
    assert square.images == client.generate(**FOX, steps=2).images
