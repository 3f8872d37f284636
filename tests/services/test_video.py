"""Video pipelines in process, frame by frame against diffusers."""

import io
from functools import cache

import av
import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image

from baton.errors import BatonError
from baton.v1.stage_pb2 import VideoFormat
from baton_services.stages.dit.video_files import NO_SOUND, encode_video
from baton_services.stock.video import Video
from tests.services.test_journal import resumed
from tests.support.cases import psnr
from tests.support.in_process import InProcess
from tests.support.stock import job_for, pictures_of, run
from tests.support.videos import MAKERS, frames_in, reference, saved_video_pipeline, sound_in
from tests.support.zoo.requests import picture

PICTURE = picture("64x64", 1)
LTX = {"stg_scale": 0, "audio_stg_scale": 0, "max_sequence_length": 32}
CASES = {  # the checkpoint, diffusers' class, and whether it starts from a picture
    "wan": ("wan", d.WanPipeline, False),
    "wan-animate": ("wan_from_picture", d.WanImageToVideoPipeline, True),
    "ltx2": ("ltx2", d.LTX2Pipeline, False),
    "ltx2-animate": ("ltx2", d.LTX2ImageToVideoPipeline, True),
    "hunyuan": ("hunyuan_video", d.HunyuanVideo15Pipeline, False),
    "hunyuan-animate": ("hunyuan_video_from_picture", d.HunyuanVideo15ImageToVideoPipeline, True),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    return cache(lambda name: (saved_video_pipeline(MAKERS[name], root / name), InProcess(root / name)))


def file_of(stack, video, kind="png"):
    return stack.runner.video_file(video, VideoFormat(format=kind, fps=24, quality=90), lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_frame_equals_diffusers_alone_in_a_batch_and_after_a_loss(models, case):
    name, kind, from_picture = CASES[case]
    pipeline, stack = models(name)
    pipeline, options = kind(**pipeline.components | _plain_config(pipeline)), LTX if name == "ltx2" else {}
    size = {} if case == "hunyuan-animate" else {"width": 64, "height": 64}
    requests, wanted = [], []
    for seed, (prompt, steps) in enumerate((("a cat walks", 4), ("rain on a dark lake", 5))):
        arguments = {"prompt": prompt, "num_inference_steps": steps, "num_frames": 17} | size | options
        wanted.append(reference(pipeline, seed, **arguments, **{"image": PICTURE} if from_picture else {})[0])
        request = {"prompt": prompt, "steps": steps, "frames": 17, "seed": seed, "options": options}
        requests.append(request | {"size": (size and "64x64") or None, "images": [PICTURE] * from_picture})
    assert psnr(wanted[0][-1], wanted[1][-1]) < 40 and psnr(wanted[0][0], wanted[0][-1]) < 45

    videos = [*pictures_of(stack, requests), resumed(stack, requests[1], [4])[0].results[0]]
    for video, frames in zip(videos, [*wanted, wanted[1]], strict=True):
        assert video.decoding
        drawn = frames_in(file_of(stack, video).data)
        assert min(psnr(own, frame) for own, frame in zip(drawn, frames, strict=True)) >= 50


def _plain_config(pipeline):
    return {key: pipeline.config[key] for key in ("boundary_ratio",) if key in pipeline.config}


@pytest.mark.slow
def test_ltx2_has_diffusers_sound_in_an_mp4_and_says_so_where_it_is_left_out(models):
    pipeline, stack = models("ltx2")
    arguments = {"prompt": "a bell", "num_inference_steps": 3, "num_frames": 17, "width": 64, "height": 64}
    wanted = reference(pipeline, 3, **arguments, **LTX, frame_rate=12)[1].audio[0]
    request = {"prompt": "a bell", "steps": 3, "frames": 17, "size": "64x64", "seed": 3, "fps": 12, "options": LTX}
    jobs = [job_for(stack, **request, format=kind) for kind in ("mp4", "webp")]
    run(stack.runner, dict.fromkeys(jobs, 0))
    torch.testing.assert_close(jobs[0].results[0].sound, wanted, atol=1e-4, rtol=0)
    assert [NO_SOUND in job.report.notices for job in jobs] == [False, True]
    sound, rate = sound_in(file_of(stack, jobs[0].results[0], "mp4").data)
    assert (rate, len(sound)) == (24_000, 2) and abs(sound.shape[1] - wanted.shape[1]) <= 2048


def test_wan_has_both_transformers_share_passes_and_takes_solvers_and_caches(models):
    _, stack = models("wan")
    found, info = stack.dit.findings, stack.runner.describe()
    assert {network for network, _ in found.layouts} == set(found.depths) == {"transformer", "transformer_2"}
    assert [task.name for task in info.tasks] == ["image"] and "previews" not in info.features
    request = {"prompt": "a cat", "steps": 10, "frames": 5, "size": "32x32", "seed": 1}
    changes = [{}, {"solver": "unipc"}, {"solver": "euler"}, {"cache_backend": "sea_cache"}]
    own, unipc, euler, cached = (
        frames_in(file_of(stack, video).data)[-1] for video in pictures_of(stack, [request | c for c in changes])
    )
    assert psnr(own, unipc) >= 50 > psnr(own, euler) > 20
    assert psnr(own, cached) > 20


def test_a_pipeline_that_changes_its_decoded_frames_decodes_them_itself(models, monkeypatch):
    pipeline, stack = models("wan")
    plain = d.video_processor.VideoProcessor.postprocess_video
    mirror = lambda self, video, **keys: plain(self, video.flip(-1), **keys)  # noqa: E731
    monkeypatch.setattr(d.video_processor.VideoProcessor, "postprocess_video", mirror)
    stack = InProcess(stack.checkpoint.folder)
    wanted, _ = reference(pipeline, 1, prompt="a cat", num_inference_steps=3, num_frames=5, width=32, height=32)
    [video] = pictures_of(stack, [{"prompt": "a cat", "steps": 3, "frames": 5, "size": "32x32", "seed": 1}])
    assert min(map(psnr, frames_in(file_of(stack, video).data), wanted)) >= 50


def test_frames_are_rounded_with_a_notice_and_limited(models):
    _, stack = models("wan")
    work = stack.work("a cat", frames=11, fps=29.97)
    assert (work.dit.sizes[0].frames, work.dit.video) == (9, VideoFormat(format="mp4", fps=29.97, quality=90))
    assert "so it makes 9" in work.notices[0]
    assert stack.work("a cat").dit.video.fps == 16
    with pytest.raises(BatonError, match=r"frames: makes \d+ pixels in all"):
        stack.work("a cat", frames=2000, size="1920x1088")
    with pytest.raises(BatonError, match="does not do the task animate; its tasks are video"):
        stack.work("a cat", images=[PICTURE])


@pytest.mark.parametrize(("kind", "least"), [("png", 58), ("webp", 30), ("mp4", 33)])
@pytest.mark.parametrize("frames", [1, 7])
def test_a_file_has_its_frames_colours_and_rate(kind, least, frames):
    pictures = [picture("96x64", seed) for seed in range(frames)]
    pixels = torch.from_numpy(np.stack(pictures)).permute(3, 0, 1, 2) / 127.5 - 1
    wanted = VideoFormat(format=kind, fps=12.5, quality=90)
    file = encode_video(Video(None, pixels, None, 0), pixels.split(3, dim=1), wanted, lambda: None)
    assert (file.frames, file.width, file.height) == (frames, 96, 64)
    assert min(psnr(a, b) for a, b in zip(frames_in(file.data), pictures, strict=True)) >= least
    if kind == "mp4":
        with av.open(io.BytesIO(file.data)) as container:
            assert container.duration == frames * 80_000
    elif frames > 1:
        for frame in range(frames):
            (opened := Image.open(io.BytesIO(file.data))).seek(frame)
            opened.load()
            assert opened.info["duration"] == 80
