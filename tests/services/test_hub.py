"""Models and adapters by their hub names, from a mock hub and from the hub's cache."""

import shutil

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import save_file

from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model, loader_of
from baton_services.weights.build import BuildConfig
from baton_services.weights.files import find_weights
from baton_services.weights.lora_sources import find_lora
from tests.support import single_files
from tests.support.cases import CHECKPOINT, checkpoint_copy, psnr, raises
from tests.support.hub import TOKEN, commit_of, mock_hub
from tests.support.in_process import InProcess
from tests.support.pipelines import draw


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's client has read its environment by now, so its settings are replaced."""
    with mock_hub({}, tmp_path / "cache") as hub:
        url = hub.env["HF_ENDPOINT"]
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("HF_TOKEN", "")
        yield hub


def test_a_gated_or_private_repo_names_the_token(hub, monkeypatch):
    hub.repos["lab/gated"] = {"main": CHECKPOINT}
    with raises("PERMISSION_DENIED", "'lab/gated' is gated: accept its terms .* set HF_TOKEN"):
        Checkpoint("lab/gated")
    with raises("NOT_FOUND", "no such model, or it is private and needs HF_TOKEN"):
        Checkpoint("lab/typo")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert Checkpoint("lab/gated").fingerprint == Checkpoint(str(CHECKPOINT)).fingerprint


def test_a_revision_chooses_the_files_online_and_offline(hub, tmp_path, monkeypatch):
    hub.repos["lab/tiny"] = {"main": CHECKPOINT, "v2": checkpoint_copy(tmp_path / "v2", {"rope_theta": 77})}
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for revision, changed in ((None, False), ("v2", True), (commit_of("v2"), True)):
            assert (Checkpoint("lab/tiny", revision=revision).json("config.json")["rope_theta"] == 77) == changed
        with raises("NOT_FOUND", "revision 'v3'"):
            Checkpoint("lab/tiny", revision="v3")
    with raises("FAILED_PRECONDITION", "revision: would do nothing"):
        Checkpoint(str(CHECKPOINT), revision="v2")


def test_glm_image_draws_offline_from_a_downloaded_snapshot(hub, pipelines, tmp_path, monkeypatch):
    folder, repo = pipelines("glm_image")[1], tmp_path / "cache/models--lab--glm"
    shutil.copytree(folder, repo / "snapshots" / commit_of("main"))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit_of("main"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    stacks = InProcess("lab/glm"), InProcess(folder)
    assert psnr(*(own.draw(own.dit_job(own.work("a cat", seed=1, size="64x64", steps=1))) for own in stacks)) >= 70
    assert stacks[0].checkpoint.tokenizers_id == stacks[1].checkpoint.tokenizers_id != ""


def test_cached_weights_load_with_the_hub_out_of_reach(hub, pipelines, monkeypatch):
    hub.repos["lab/z"], file = {"main": pipelines("z_image")[1]}, "vae/diffusion_pytorch_model"
    checkpoint = Checkpoint("lab/z")
    cached = checkpoint.file(f"{file}.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # too late for the checkpoint to know
    assert checkpoint.file(min(find_weights(checkpoint, file).filenames.values())) == cached
    assert checkpoint.tokenizers_id == ""
    with raises("UNAVAILABLE", "fetching transformer/"):
        find_weights(checkpoint, "transformer/diffusion_pytorch_model")


def test_a_single_file_is_a_model_whose_base_is_inferred(hub, pipelines, tmp_path, monkeypatch):
    (pipeline, base), request = pipelines("flux"), {"seed": 1, "size": "64x64", "steps": 2}
    (tmp_path / "repo/v1").mkdir(parents=True)
    file = single_files.save(single_files.whole_pipeline(pipeline), tmp_path / "repo/v1/flux.safetensors")
    hub.repos["lab/merge"] = {"old": tmp_path / "repo"}
    with raises("NOT_FOUND", "FLUX.1-dev.* the base of .*BASE --component all=FILE"):
        Checkpoint(str(file))
    hub.repos["black-forest-labs/FLUX.1-dev"] = {"main": base}
    checkpoint = Checkpoint("lab/merge/v1/flux.safetensors", revision="old")
    assert checkpoint.fingerprint == Checkpoint(str(base)).fingerprint
    for kind in ("encoder", "dit"):
        build = BuildConfig(kind, False, torch.device("cpu"), torch.float32)
        loader_of(checkpoint).estimate(checkpoint, build)
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]  # by a gateway or a dry run
    load_model(checkpoint, build)
    assert [name for name in hub.fetched if name.endswith(".safetensors")] == ["flux.safetensors"]
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        stack = InProcess(file)
        assert psnr(stack.draw(stack.dit_job(stack.work("a cat", **request))), draw(pipeline, "a cat", **request)) >= 70


def test_a_file_that_cannot_be_a_model_is_refused(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "a.safetensors")
    for name, message in (("a.safetensors", "cannot tell its base"), ("a.gguf", "--component"), ("a.CKPT", "pickle")):
        with raises("FAILED_PRECONDITION", message):
            Checkpoint(str(tmp_path / name))


def test_an_adapters_one_file_may_have_any_name(hub, tmp_path, monkeypatch):
    (folder := tmp_path / "ink/checkpoint-500").mkdir(parents=True)
    for file in (folder / "early.safetensors", folder.parent / "ink-v3.safetensors"):
        save_file({"a": torch.ones(1)}, file)
    hub.repos["lab/ink"] = {"main": folder.parent}
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert find_lora("lab/ink")[0].name == "ink-v3.safetensors"
        assert find_lora("lab/ink/checkpoint-500/early.safetensors")[0].name == "early.safetensors"
