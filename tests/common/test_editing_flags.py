"""Masks, control pictures and pipeline options, as flags and in files of prompts."""

import hashlib
import json
import re
from contextlib import contextmanager

import pytest

from baton.cli import abilities, options, serve, stacks
from baton.cli.batch.folder import open_folder
from baton.cli.batch.prompts import PromptFile
from baton.cli.batch.run import Batch
from baton.cli.batch.sources import Source, _local_source
from baton.cli.main import build_app
from baton.client.events import read_model
from baton.v1 import gateway_pb2 as pb
from tests.support.cases import raises


class Started(Exception):
    """Stops a command where it would start processes, and carries their settings."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def start(settings):
        raise Started(settings)

    for module, name in ((stacks, "launch"), (serve, "launch"), (serve, "run_service")):
        monkeypatch.setattr(module, name, start)
    monkeypatch.setattr(stacks.logs, "configure", lambda *given: None)
    monkeypatch.chdir(tmp_path)
    for name in ("photo", "mask", "depth"):
        (tmp_path / f"{name}.png").write_text(name)
    return tmp_path


def run(line):
    build_app()(line.split(), standalone_mode=False)


def started_by(line):
    with pytest.raises(Started) as stopped:
        run(line)
    return stopped.value.args[0]


def model_of(line):
    [entry] = started_by(line).models.values()
    return entry


def test_the_flags_become_the_requests_options(monkeypatch):
    sent = []
    monkeypatch.setattr(
        "baton.cli.generate._generate_one", lambda context, prompt, request, *rest: sent.append(request)
    )
    run(
        "generate a --image photo.png --mask mask.png --strength 0.5 --no-keep-unmasked --control a=depth.png"
        " --control b.c=photo.png --control-scale 0 --option n=2 --option on=true --option text=a=b --option nan=NaN"
        ' --option digits="2" --option list=[1,0.5]'
    )
    assert options.given(**sent[0]) == {
        "images": [b"photo"],
        "mask": b"mask",
        "strength": 0.5,
        "keep_unmasked": False,
        "control": {"a": b"depth", "b.c": b"photo"},
        "control_scale": 0,
        "options": {"n": 2, "on": True, "text": "a=b", "nan": "NaN", "digits": "2", "list": [1, 0.5]},
    }


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("generate a --option eta=1 --option eta=2", "--option: gives eta twice"),
        ("generate a --option eta", "--option: must be KEY=JSON"),
        ("generate a --control depth.png", "--control: must be NAME=FILE"),
        ("generate a --control =depth.png", "--control: must be NAME=FILE"),
        ("generate a --control a=none.png", "control.a: cannot read none.png"),
        ("generate a --image photo.png --mask none.png", "mask: cannot read none.png"),
        ("generate a --mask mask.png", "images: a picture is missing"),
        ("generate a --controlnet a=net", "--controlnet: would do nothing without --control"),
        ("generate a --controlnet a=net --target 127.0.0.1:1", "--controlnet: sets up a local stack"),
        ("generate", "PROMPT: is missing"),
        ("serve --controlnet a=net --controlnet a=other", "--controlnet: gives a twice"),
        ("serve --controlnet a=net --config stack.yaml", "goes under that model's `controlnets`"),
        ("serve --default options=eta", "options: is out of range or of the wrong type"),
    ],
)
def test_a_bad_flag_is_named_before_anything_starts(line, problem):
    with raises("INVALID_ARGUMENT", re.escape(problem)):
        run(line)


def test_a_local_stack_runs_the_stock_pipeline_when_a_flag_needs_it(pipelines):
    flux = f"--model {pipelines('flux')[1]}"
    for flags, pipeline in (
        ("a", "flux"),
        ("a --option eta=1", "stock"),
        ("a --option eta=1 --pipeline stock_dit", "stock_dit"),
        ("--controlnet depth=net --control depth=depth.png", "stock"),
    ):
        entry = model_of(f"generate {flux} {flags}")
        assert entry.open()[1].name == pipeline
    assert entry.controlnets == {"depth": "net"}
    assert model_of("generate --image photo.png --option eta=1").pipeline is None  # the miniature has no other


def test_the_services_take_controlnets(pipelines, monkeypatch):
    flux = pipelines("flux")[1]
    worker = started_by(f"worker dit {flux} --stock --controlnet a=net")
    assert (worker.stock, worker.controlnets) == (True, {"a": "net"})
    monkeypatch.setenv("BATON_CONTROLNETS", "a=net b=org/net")
    assert model_of(f"serve {flux}").controlnets == {"a": "net", "b": "org/net"}


def test_the_status_lists_what_a_model_does():
    described = {"eta": "number; default 0.0", "clip_skip": "integer; default null"}
    model = pb.Model(alias="m", tasks=["image", "control"], controlnets=["depth"], options=described)
    assert abilities.of_served(read_model(model)).splitlines() == [
        "m",
        "  tasks: image, control",
        "  controlnets: depth",
        "  options:",
        "    clip_skip: integer; default null",
        "    eta: number; default 0.0",
    ]


LINE = {"prompt": "a", "images": ["photo.png"], "mask": "mask.png", "strength": 0.5, "keep_unmasked": False}
LINE |= {"control": {"depth": "depth.png"}, "control_scale": 2, "options": {"eta": 1}}


@contextmanager
def batch_of(folder, text, name="lines.jsonl", shared=None, source=None):
    (folder / name).write_text(text)
    errors = []
    with open_folder(folder / "out") as out:
        sources = {"": source or Source("model")}
        file = PromptFile.read(folder / name)
        yield Batch(file, out, shared or {}, sources.get, lambda _, error: errors.append(error)), errors


def test_a_line_and_a_row_read_their_pictures_beside_the_file_and_record_hashes(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    table = "Prompt;Image;Mask;Strength;Keep unmasked;Control;Control scale;Options\n"
    table += 'a;photo.png;mask.png;0,5;FALSE;"{""depth"": ""depth.png""}";2;"{""eta"": 1}"'
    photo, mask, depth = (f"sha256:{hashlib.sha256(data).hexdigest()}" for data in (b"photo", b"mask", b"depth"))
    for text, name, number in ((json.dumps(LINE), "lines.jsonl", 1), (table, "rows.csv", 2)):
        with batch_of(folder, text, name, {"options": {"eta": 0, "flag": True}}) as (batch, _):
            prompt, request, settings = batch._request(number)
        assert (request["mask"], request["control"]) == (b"mask", {"depth": b"depth"})
        hashes = {"images": [photo], "mask": mask, "control": {"depth": depth}}
        assert {"prompt": prompt} | settings == LINE | hashes | {"options": {"eta": 1, "flag": True}}


def test_a_changed_mask_control_picture_or_controlnet_is_drawn_again(folder):
    flags = dict.fromkeys(["target", "model", "adapter", "revision", "pipeline", "quantize", "components"])
    (folder / "net.safetensors").write_text("net")

    def key():
        source = _local_source(flags | {"controlnets": ["depth=net.safetensors"]})
        with batch_of(folder, json.dumps(LINE), source=source) as (batch, _):
            return batch.plan()[0].key

    keys = [key(), key()]
    for name in ("mask.png", "depth.png", "net.safetensors"):
        (folder / name).write_text("changed")
        keys.append(key())
    assert (keys[0], len(set(keys))) == (keys[1], 4)


def test_a_bad_picture_fails_only_its_line(folder):
    changes = [{"mask": ["mask.png"]}, {"mask": "none.png"}, {"control": "depth.png"}, {"control": {"a": 1}}, {}]
    with batch_of(folder, "\n".join(json.dumps(LINE | change) for change in changes)) as (batch, errors):
        assert [job.line for job in batch.plan()] == [5]
    assert [error.field for error in errors] == ["mask", "mask", "control", "control.a"]


def test_flags_may_leave_the_pictures_to_the_rows_and_those_need_no_prompt(folder):
    for text in ("prompt,image\n,photo.png", "image\nphoto.png"):
        (folder / "rows.csv").write_text(text)
        started_by("generate --prompts rows.csv -o out --strength 0.5")
