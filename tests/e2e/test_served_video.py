"""A tiny Wan behind a gateway, with its autoencoder in a stage of its own."""

import io
import json

import openai
import pytest
from PIL import Image

from baton import Client, Progress
from tests.support import videos
from tests.support.cases import psnr, raises
from tests.support.processes import baton, running, wait_for_replicas
from tests.support.web import openai_client

pytestmark = pytest.mark.slow
SMALL = {"size": "32x32", "frames": 9, "steps": 4, "seed": 3}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    pipeline = videos.saved_video_pipeline(videos.wan, folder / "wan")
    keys = {"ann": {"key": "ann"}, "short": {"key": "short", "max_frames": 5}}
    (folder / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    flags = ["--pipeline=stock_vae", "--dtype=float32", "--http-port=0", "--jobs", folder / "jobs.sqlite"]
    flags += ["--mark-generated", "--api-keys", folder / "keys.yaml", "--failover-wait=200"]
    with running("serve", folder / "wan", *flags) as own, Client(own.address, api_key="ann") as own.client:
        own.pipeline = pipeline
        yield own


def worst(frames, wanted):
    return min(psnr(own, other) for own, other in zip(frames, wanted, strict=True))


def test_the_command_saves_diffusers_frames(served, tmp_path):
    flags = ["--target", served.address, "--api-key=ann", *(f"--{name}={value}" for name, value in SMALL.items())]
    for name in ("a.png", "a.mp4", "a.webp"):
        assert "9 frames" in baton("generate", "a fox", "-o", name, *flags, cwd=tmp_path).stderr
        data = (tmp_path / name).read_bytes()
        assert len(videos.frames_in(data)) == 9 and b"trainedAlgorithmicMedia" in data
    arguments = {"prompt": "a fox", "width": 32, "height": 32, "num_frames": 9, "num_inference_steps": 4}
    wanted, _ = videos.reference(served.pipeline, 3, **arguments)
    assert worst(videos.frames_in((tmp_path / "a.png").read_bytes()), wanted) >= 50


def test_the_openai_package_makes_lists_and_deletes_videos(served):
    with openai_client(served, "ann") as api:
        asked = {"prompt": "a fox", "seconds": "1", "size": "32x32", "extra_body": {"num_inference_steps": 4, "fps": 8}}
        video = api.videos.create_and_poll(**asked, poll_interval_ms=100)
        assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "32x32", "1")
        assert len(videos.frames_in(api.videos.download_content(video.id).read())) == 9
        Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "png")
        with pytest.raises(openai.BadRequestError, match="input_reference: this model does not do the task animate"):
            api.videos.create(**asked, input_reference=("a.png", file.getvalue()))
        assert api.videos.list(limit=1, order="asc").data[0].id == video.id
        assert api.videos.delete(video.id).deleted
        assert video.id not in [own.id for own in api.videos.list()]


@pytest.mark.parametrize("name", ["ltx2", "hunyuan_video"])
def test_the_other_families_load_in_real_workers(name, tmp_path):
    videos.saved_video_pipeline(videos.MAKERS[name], tmp_path / name)
    flags = ["--model", name, "--size=64x64", "--frames=9", "--steps=2", "-o", "a.mp4"]
    ended = baton("generate", "a fox", *flags, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(videos.frames_in((tmp_path / "a.mp4").read_bytes())) == 9


def test_a_key_has_a_limit_on_frames(served):
    with Client(served.address, api_key="short") as client, raises("INVALID_ARGUMENT", "frames: makes 9"):
        client.submit("a fox", **SMALL)


def test_a_video_goes_on_where_its_worker_was_killed(served):
    client, options = served.client, SMALL | {"steps": 300, "format": "png"}
    twin, events = client.generate("a fox", **options), client.stream("a fox", **options)
    assert [stage.stage for stage in twin.timings.stages][-2:] == ["dit", "vae"]
    next(event for event in events if isinstance(event, Progress) and event.step > 100)
    served.worker_at(next(own.address for own in client.models()[0].replicas if own.stage == "dit")).kill()
    result = list(events)[-1]
    assert result.retries == 1 and 0 < result.steps.redone <= 30
    assert result.images == twin.images
    wait_for_replicas(client, len(twin.timings.stages))
