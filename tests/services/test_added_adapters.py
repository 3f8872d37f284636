"""Adapters that are added to a running model, put through the checks of those that it starts with."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from tests.services import test_adapters, test_compiled_families, test_lora_files, test_stock_features
from tests.support import in_process
from tests.support.adapters import with_adapter
from tests.support.cases import raises
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.zoo import save


def load_and_add(checkpoint, build, adapters=None):
    loaded, versions = load_model(checkpoint, build, more_adapters=True), {}
    for name, source in (adapters or {}).items():
        adapter = loaded.adapter_layers.read(source)
        with torch.inference_mode():
            loaded.adapter_layers.swap([], "before", adapter)
            loaded.adapter_layers.swap(["before"], name, adapter)
        versions[name] = adapter.version
    return replace(loaded, adapters=versions)


@pytest.fixture(autouse=True)
def _adding(monkeypatch):
    for module in (in_process, test_adapters):
        monkeypatch.setattr(module, "load_model", load_and_add)


@pytest.mark.filterwarnings("ignore:The following rank_pattern")
def test_several_in_a_language_models_batch(tmp_path):
    test_adapters.test_each_row_of_a_batch_equals_its_merged_model(tmp_path, "llama", {})


@pytest.mark.parametrize("case", ["musubi", "lokr", "bias"])
def test_each_kind_of_update(pipelines, tmp_path, case):
    test_lora_files.test_a_trainers_file_draws_what_diffusers_draws(pipelines, tmp_path, case)


def test_dora(pipelines, tmp_path):
    test_lora_files.test_dora_draws_what_diffusers_draws_at_any_scale(pipelines, tmp_path, 0.4)


def test_adding_one_compiles_nothing_again(monkeypatch, pipelines, tmp_path):
    test_compiled_families.test_an_adapter_of_one_block_leaves_the_others_compiled(monkeypatch, pipelines, tmp_path)


def test_a_stock_pipelines_convolutions_and_text_encoder(tmp_path):
    save("sdxl", tmp_path / "sdxl")
    test_stock_features.test_each_request_chooses_a_kohya_adapter_of_a_unet_and_its_text_encoder(
        lambda name: tmp_path / name, tmp_path
    )


@pytest.fixture
def layers(tmp_path):
    (network := tiny_causal_lm(tiny_config("llama"))).save_pretrained(tmp_path / "base")
    with_adapter(network, tmp_path / "ink", 0, target_modules="all-linear")
    build = BuildConfig("ar", False, torch.device("cpu"), torch.float32)
    return load_and_add(Checkpoint(str(tmp_path / "base")), build).adapter_layers


def test_removing_one_frees_its_memory(layers, tmp_path):
    layers.swap([], "ink", adapter := layers.read(str(tmp_path / "ink")))
    held = [weakref.ref(tensor) for *_, tensors in adapter.parts for tensor in tensors]
    size = adapter.size
    del adapter
    assert sum(tensor().nbytes for tensor in held) == size
    layers.swap(["ink"], "other", layers.read(str(tmp_path / "ink")))
    assert all(tensor() is None for tensor in held)


def test_a_language_models_lone_file_needs_its_settings(layers, tmp_path):
    tensors, path = load_file(tmp_path / "ink/adapter_model.safetensors"), tmp_path / "ink.SAFETENSORS"
    save_file(tensors, path)
    with raises("FAILED_PRECONDITION", "does not say its lora_alpha"):
        layers.read(str(path))
    save_file(tensors, path, {"lora_adapter_metadata": json.dumps({"peft_type": "LORA", "lora_alpha": 8})})
    assert layers.read(str(path)).version == layers.read(str(tmp_path / "ink")).version
