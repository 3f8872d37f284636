"""Every tensor and dtype of a checkpoint is applied rightly, or refused by its name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.checkpoint import Checkpoint
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from tests.support.cases import CHECKPOINT, edit_json, raises
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.stock import saved_stock

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 4096\n"
# The model, its stage, a folder in it, and how the name of a matrix there ends.
NETWORKS = {
    "hunyuan": ("hunyuan", "dit", "", "o_proj.weight"),
    "transformer": ("z_image", "dit", "transformer", "to_q.weight"),
    "encoder": ("z_image", "encoder", "text_encoder", "q_proj.weight"),
    "causal_lm": ("llama", "ar", "", "q_proj.weight"),
    "stock": ("stock", "dit", "unet", "to_q.weight"),
}


class Network:
    """A copy of a checkpoint, and the file with one matrix of it."""

    def __init__(self, folder, kind, part, ending):
        self.folder, self.kind, self.part = folder, kind, folder / part
        files = sorted(self.part.glob("*.safetensors"))
        self.file, self.name = next((file, key) for file in files for key in load_file(file) if key.endswith(ending))
        self.weight = load_file(self.file)[self.name].clone()

    def store(self, tensors):
        save_file({key: own.clone() for key, own in load_file(self.file).items()} | tensors, self.file)

    def load(self):
        return load_model(
            Checkpoint(str(self.folder)), BuildConfig(self.kind, False, torch.device("cpu"), torch.float32)
        )


@pytest.fixture
def network(request, pipelines, tmp_path):
    model, *place = NETWORKS[request.param]
    if model == "llama":
        tiny_causal_lm(tiny_config("llama")).save_pretrained(tmp_path)
    elif model == "stock":
        saved_stock(tmp_path)
    else:
        shutil.copytree(CHECKPOINT if model == "hunyuan" else pipelines(model)[1], tmp_path, dirs_exist_ok=True)
    return Network(tmp_path, *place)


def each_of(*names):
    return pytest.mark.parametrize("network", names or NETWORKS, indirect=True)


@each_of("transformer", "encoder", "causal_lm", "stock")
def test_float8_loads_with_its_scale_or_without_and_other_quantizations_are_refused(network):
    narrow = network.weight.to(torch.float8_e4m3fn)
    network.store({network.name: narrow})
    plain = network.load().whole_id
    network.store({network.name + "_scale": torch.tensor(0.5)})
    assert network.load().whole_id != plain
    edit_json(network.part / "config.json", {"quantization_config": {"quant_method": "awq"}})
    with raises("FAILED_PRECONDITION", "is quantized with awq"):
        network.load()


@each_of("encoder", "causal_lm")
def test_plain_float8_has_the_identity_of_its_values(network):
    narrow = network.weight.to(torch.float8_e4m3fn)
    network.store({network.name: narrow.float()})
    before = network.load().whole_id
    network.store({network.name: narrow})
    assert network.load().whole_id == before


@each_of()
def test_integers_are_refused(network):
    network.store({network.name: (100 * network.weight).to(torch.int8)})
    with raises("FAILED_PRECONDITION", f"{network.name} is stored as I8"):
        network.load()


@each_of()
@pytest.mark.parametrize("beside", [True, False])
def test_an_unknown_tensor_is_refused(network, beside):
    name = network.name.replace(".weight", ".lora_A.weight") if beside else "steering.weight"
    network.store({name: torch.ones(2, 2)})
    with raises("FAILED_PRECONDITION", f"has no place for {name}"):
        network.load()


@pytest.mark.parametrize(
    ("network", "change", "name"),
    [
        ("hunyuan", {"num_hidden_layers": 2}, "model.layers.2."),
        ("transformer", {"n_layers": 1}, "layers.1."),
        ("causal_lm", {"num_hidden_layers": 3}, "model.layers.3."),
    ],
    indirect=["network"],
)
def test_a_configuration_with_too_few_layers_is_refused(network, change, name):
    edit_json(network.part / "config.json", change)
    with raises("FAILED_PRECONDITION", f"has no place for {name}"):
        network.load()


@each_of("encoder", "causal_lm")
def test_saved_buffers_and_other_tasks_heads_change_nothing(network):
    before = network.load().whole_id
    attention = network.name.removesuffix("q_proj.weight")
    extras = {f"{attention}rotary_emb.inv_freq": torch.ones(8), f"{attention}k_scale": torch.ones(())}
    extras |= {"embeddings.position_ids": torch.arange(9), "h.0.attn.bias": torch.ones(3, 3, dtype=torch.bool)}
    extras |= {name: torch.ones(2, 2) for name in ("v_head.summary.weight", "vision_tower.fc.weight", "mtp.fc.weight")}
    network.store(extras | ({"lm_head.weight": torch.ones(320, 32)} if network.kind == "encoder" else {}))
    assert network.load().whole_id == before


@each_of("causal_lm")
def test_a_bias_of_the_models_own_head_is_not_harmless(network):
    network.store({"lm_head.bias": torch.ones(640)})
    with raises("FAILED_PRECONDITION", "has no place for lm_head.bias"):
        network.load()


@each_of("transformer", "encoder", "causal_lm", "stock")
def test_a_folder_with_only_a_variant_loads_it(network):
    before = network.load().whole_id
    network.file.rename(network.file.with_suffix(".fp16.safetensors"))
    assert network.load().whole_id == before


@each_of("hunyuan")
def test_a_variant_in_shards_loads(network):
    before, index = network.load().whole_id, network.folder / "model.safetensors.index.json"
    index.rename(index.with_suffix(".fp16.json"))
    assert network.load().whole_id == before


@each_of()
def test_a_git_lfs_pointer_is_named(network):
    network.file.write_text(POINTER)
    with raises("FAILED_PRECONDITION", f"{network.file.name} is a Git LFS pointer"):
        network.load()


def test_a_vae_may_spell_temporal_downsample_rightly(pipelines, tmp_path):
    config = shutil.copytree(pipelines("qwen_image")[1], tmp_path, dirs_exist_ok=True) / "vae/config.json"
    config.write_text(config.read_text().replace("temperal_", "temporal_"))
    network = Network(tmp_path, "dit", "vae", "weight")
    assert network.load().model.scale == 8
    edit_json(config, {"temporal_downsample": [True, True, True]})  # so the key is read, and not the default
    with raises("FAILED_PRECONDITION", "lists no tensor .*time_conv"):
        network.load()


@pytest.mark.parametrize(("name", "folder"), [("flux", "tokenizer_2"), ("glm_image", "processor")])
def test_the_tokenizers_have_an_id_apart_from_the_fingerprint(pipelines, tmp_path, name, folder):
    def ids():
        return Checkpoint(str(tmp_path)).fingerprint, Checkpoint(str(tmp_path)).tokenizers_id

    file = shutil.copytree(pipelines(name)[1], tmp_path, dirs_exist_ok=True) / folder / "tokenizer.json"
    fingerprint, original = ids()
    edit_json(file, {})  # only its indentation changes
    assert ids() == (fingerprint, original)
    edit_json(file, {"normalizer": {"type": "Lowercase"}})
    assert ids()[0] == fingerprint
    assert ids()[1] not in ("", original)
    shutil.rmtree(file.parent)
    assert ids() == (fingerprint, "")
