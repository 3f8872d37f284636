import os
import subprocess
import sys

import pytest
import torch

from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from baton_services.weights.identity import digest
from tests.support.cases import CHECKPOINT, checkpoint_copy, raises
from tests.support.hub import mock_hub

FIRST_SHARD = "model-0001-of-0005.safetensors"


def load(folder, kind, own_prefix=False, dtype=torch.float32):
    return load_model(Checkpoint(str(folder)), BuildConfig(kind, own_prefix, torch.device("cpu"), dtype))


def parts(model):
    return {".".join(name.split(".")[: 2 if name.startswith(("model.", "vae.")) else 1]) for name in model.state_dict()}


def test_each_stage_holds_only_what_it_needs():
    drawing = {
        "model.layers",
        "timestep_emb",
        "time_embed",
        "time_embed_2",
        "patch_embed",
        "final_layer",
        "vae.decoder",
        "vae.encoder",
    }
    reading = {
        "model.wte",
        "vae.encoder",
        "vision_model",
        "vision_aligner",
        "timestep_emb",
        "time_embed",
        "patch_embed",
    }
    assert parts(load(CHECKPOINT, "ar").model) == reading | {"model.layers", "model.ln_f", "lm_head"}
    assert parts(load(CHECKPOINT, "dit").model) == drawing
    assert parts(load(CHECKPOINT, "dit", own_prefix=True).model) == drawing | reading


def test_routers_and_the_vae_stay_in_float32():
    for name, tensor in load(CHECKPOINT, "dit", True, torch.bfloat16).model.state_dict().items():
        assert tensor.dtype == (torch.float32 if "gate.wg" in name or name.startswith("vae.") else torch.bfloat16)


def test_stages_of_one_checkpoint_share_a_weights_id_in_any_dtype():
    assert load(CHECKPOINT, "ar").shared_id == load(CHECKPOINT, "dit", dtype=torch.bfloat16).shared_id


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_truncated_shard_is_named(tmp_path, kept):
    shard = checkpoint_copy(tmp_path) / FIRST_SHARD
    shard.write_bytes(shard.read_bytes()[:kept])
    with raises("FAILED_PRECONDITION", f"{FIRST_SHARD} is truncated or damaged"):
        load(tmp_path, "ar")


@pytest.mark.parametrize("filename", [FIRST_SHARD, "config.json", "model.safetensors.index.json"])
def test_a_missing_file_is_named(tmp_path, filename):
    (checkpoint_copy(tmp_path) / filename).unlink()
    with raises("NOT_FOUND", f"has no {filename}"):
        load(tmp_path, "ar")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"hidden_act": "gelu"}, "hidden_act.*got 'gelu'"),
        ({"use_qk_norm": False}, "use_qk_norm"),
        ({"patch_size": 2}, "patch_size"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"moe_topk": [3]}, "moe_topk has 1 entries for 3 layers"),
        ({"num_experts": 9}, "lists no tensor model.layers.0.mlp.experts.8"),
        ({"vocab_size": 641}, r"has the shape \[640, 64\], and config.json calls for \[641, 64\]"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused_by_name(tmp_path, change, problem):
    with raises("FAILED_PRECONDITION", problem):
        load(checkpoint_copy(tmp_path, change), "ar")


def test_sizes_that_make_no_model_are_refused(tmp_path):
    with raises("FAILED_PRECONDITION", "config.json do not make a model"):
        load(checkpoint_copy(tmp_path, {"patch_embed_hidden_dim": 48}), "dit")


def test_a_hub_name_fetches_only_the_shards_that_the_stage_needs(tmp_path):
    program = """import torch; from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model; from baton_services.weights.build import BuildConfig
print(load_model(Checkpoint("lab/tiny"), BuildConfig("ar", False, torch.device("cpu"), torch.float32)).shared_id)"""
    with mock_hub({"lab/tiny": {"main": CHECKPOINT}}, tmp_path) as hub:
        printed = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | hub.env, capture_output=True, text=True
        )
    loaded = load(CHECKPOINT, "ar")
    model, weights_id = loaded.model, loaded.shared_id
    assert printed.stdout.strip() == weights_id, printed.stderr
    index = Checkpoint(str(CHECKPOINT)).json("model.safetensors.index.json")["weight_map"]
    shards = {name for name in hub.fetched if name.endswith(".safetensors")}
    assert shards == {index[name] for name in model.state_dict()} < set(index.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_digest_sees_one_changed_value_and_swapped_rows(dtype):
    weight = torch.randn(300, 200, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weight.clone()
    nudged[170, 99] *= 1.01
    assert len({digest(x) for x in (weight, weight.clone(), nudged, weight.roll(1, 0))}) == 3
    assert digest(weight[0]) != digest(weight[0].roll(1))
