"""Tiny random models of transformers' architectures, against their own forward pass."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.checkpoint import Checkpoint
from baton_services.backends.checked import Backends
from baton_services.backends.packing import packing_called_layers
from baton_services.models import load_model
from baton_services.weights.build import BuildConfig
from tests.support.cases import assert_close, edit_json, raises
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.in_process import last_logits

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
SHARING = {"vocab_size_per_layer_input": 640, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
SHARING["layer_types"] = ["sliding_attention", "full_attention"] * 2
SERVED = {
    "llama": {},
    "mistral": {},  # a window in every layer
    "qwen3": {},
    "qwen3_moe": {},
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 32},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma4_text": SHARING,  # layers with other head sizes, and layers that borrow keys
    "gpt_oss": {},  # sinks
    "deepseek_v3": {},  # values narrower than keys
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5},
}


def saved(folder, model_type, **keys):
    (reference := tiny_causal_lm(tiny_config(model_type, **keys))).save_pretrained(folder)
    return reference


def load(folder, dtype=torch.float32):
    return load_model(Checkpoint(str(folder)), BuildConfig("ar", False, torch.device("cpu"), dtype))


@pytest.mark.parametrize("model_type", SERVED)
def test_a_mixed_batch_gives_each_texts_own_logits(tmp_path, model_type):
    reference = saved(tmp_path, model_type, **SERVED[model_type])
    texts = [torch.randint(500, (length,)).tolist() for length in (300, 2, 40, 33)]
    with torch.inference_mode():
        expected = torch.stack([reference(torch.tensor([ids])).logits[0, -1] for ids in texts])
    assert_close(last_logits(load(tmp_path).model, texts), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_transformers_own(tmp_path, dtype):
    reference, ids = saved(tmp_path, "llama"), torch.randint(500, (4, 40))
    with torch.inference_mode():
        exact, theirs = reference(ids).logits[:, -1], reference.to(dtype)(ids).logits[:, -1]
    assert (last_logits(load(tmp_path, dtype).model, ids.tolist()) - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("model_type", "keys", "problem"),
    [
        ("mamba", {}, "MambaForCausalLM cannot be served: it has layers of type"),
        ("bloom", {}, "BloomForCausalLM cannot be served: it does not use transformers' attention interface"),
        ("llama4_text", {"intermediate_size_mlp": 32}, "Llama4ForCausalLM cannot be served: .*chunked_attention"),
        ("bert", {}, "BertLMHeadModel cannot be served: in a batch, its logits differ"),
    ],
)
def test_an_architecture_that_would_be_wrong_is_refused_by_name(tmp_path, model_type, keys, problem):
    saved(tmp_path, model_type, **keys)
    with raises("FAILED_PRECONDITION", problem):
        load(tmp_path)


def test_the_context_ends_where_longrope_would_change_the_whole_batch(tmp_path):
    saved(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=128)
    assert load(tmp_path).model.context_length == 128


def test_remote_code_pickles_and_missing_tensors_are_refused(tmp_path):
    reference = saved(tmp_path, "llama")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if k != "model.norm.weight"}, tmp_path / "model.safetensors")
    with raises("FAILED_PRECONDITION", "has no tensor model.norm.weight"):
        load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    with raises("FAILED_PRECONDITION", "safetensors"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", {"model_type": "mine", "architectures": ["MineForCausalLM"]})
    with raises(
        "FAILED_PRECONDITION", "MineForCausalLM cannot be served: transformers has no causal LM of type 'mine'"
    ):
        load(tmp_path)


@pytest.mark.skipif("x86" not in torch.backends.quantized.supported_engines, reason="FBGEMM runs only on x86")
@pytest.mark.parametrize(("stored", "backend"), [(torch.bfloat16, "fbgemm"), (torch.float32, "onednn")])
@torch.inference_mode()
def test_weights_are_kept_in_float16_only_where_that_loses_nothing(stored, backend):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(64, width, bias=width > 16) for width in (32, 16, 48))
    layers.to(stored).float()
    backends, (x, other) = Backends(), torch.randn(2, 5, 64)

    def outputs(second_input):
        return [layers[0](x), layers[1](second_input), layers[2](x)]

    wanted = outputs(x), outputs(other)
    with packing_called_layers(layers, backends):
        outputs(x)
    assert backends.running["linear layers"] == backend
    torch.testing.assert_close((outputs(x), outputs(other)), wanted, atol=1e-6, rtol=0)
