"""LoRA against the models that PEFT merges."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.checkpoint import Checkpoint
from baton.v1.stage_pb2 import HIDDEN_ALL, ArWork, Instruction, Prompt, Sample, Sampling
from baton_services.models import load_model
from baton_services.stages.prompt import select_loras
from baton_services.weights.build import BuildConfig
from tests.support.adapters import merged, with_adapter
from tests.support.ar_bench import Bench
from tests.support.cases import assert_close, edit_json, raises
from tests.support.causal_lms import tiny_causal_lm, tiny_config

GEMMA4 = {
    "vocab_size_per_layer_input": 640,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
IDS = list(range(5, 45))


def load(folder, **adapters):
    sources = {name: str(source) for name, source in adapters.items()}
    return load_model(Checkpoint(str(folder)), BuildConfig("ar", False, torch.device("cpu"), torch.float32), sources)


@pytest.fixture
def llama(tmp_path):
    network = tiny_causal_lm(tiny_config("llama"))
    network.save_pretrained(tmp_path / "base")
    return network


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:The following rank_pattern")
@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("gpt2", {}), ("gemma4_text", GEMMA4)])
def test_each_row_of_a_batch_equals_its_merged_model(tmp_path, family, keys):
    base = tiny_causal_lm(tiny_config(family, **keys))
    base.save_pretrained(tmp_path / "base")
    patterns = {"rank_pattern": {"down_proj": 7, "c_fc": 7}, "alpha_pattern": {r"1\.mlp\..*": 30}, "use_rslora": True}
    recipes = {
        "all": {"target_modules": "all-linear"},
        "unused": {"target_modules": "all-linear"},
        "few": {"target_modules": ["q_proj", "c_attn"], "r": 2},
        "patterns": {"target_modules": "all-linear", **patterns},
    }

    def reference(scales):
        network = copy.deepcopy(base)
        for name, scale in scales.items():
            network = merged(with_adapter(network, tmp_path / name, list(recipes).index(name), **recipes[name]), scale)
        return network

    reference(dict.fromkeys(recipes, 1))
    loaded = load(tmp_path / "base", **{name: tmp_path / name for name in recipes})
    chosen = [{}, {"all": 1.0}, {"all": -0.5}, {"few": 2.0}, {"patterns": 1.0}, {"all": 0.5, "patterns": 0.25}]
    work = ArWork(
        prompt=Prompt(ids=IDS), script=[Instruction(sample=Sample())], max_tokens=3, sampling=Sampling(logprobs=0)
    )
    bench = Bench(loaded.model)
    for hidden in (HIDDEN_ALL, 0):  # the second time from the cache, which each choice must have to itself
        work.hidden = hidden
        jobs = [bench.add(copy.deepcopy(work), loras=select_loras(scales, loaded.adapters)) for scales in chosen]
        bench.run()
        for scales, job in zip(chosen, jobs, strict=True):
            expected = reference(scales)(torch.tensor([job.rows[0].ids[:-1]]), output_hidden_states=True)
            picks = [event.logprob for event in job.outbox if not isinstance(event, torch.Tensor)]
            best = expected.logits[0, -3:].log_softmax(-1).max(-1)
            assert [pick.token_id for pick in picks] == best.indices.tolist()
            assert [pick.logprob for pick in picks] == pytest.approx(best.values.tolist(), abs=1e-4)
            assert job.rows[0].num_cached_tokens == (0 if hidden else len(IDS) - 1)
            if hidden:
                states = torch.cat([event for event in job.outbox if isinstance(event, torch.Tensor)])
                assert_close(states, expected.hidden_states[-1][0])
    assert bench.passes[0] == len(chosen) * len(IDS)
    assert loaded.model.takes_embeddings == (family != "gemma4_text")


def test_an_adapter_is_known_by_what_it_does(llama, tmp_path):
    for name, seed, alpha in (("a", 0, 8), ("same", 0, 8), ("other", 1, 8), ("stronger", 0, 9)):
        with_adapter(copy.deepcopy(llama), tmp_path / name, seed, target_modules=["q_proj"], lora_alpha=alpha)
    ids = load(tmp_path / "base", **{name: tmp_path / name for name in ("a", "same", "other", "stronger")}).adapters
    assert ids["a"] == ids["same"]
    assert len(set(ids.values())) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "norm.weight is not a LoRA factor"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(llama, tmp_path, keys, problem):
    with_adapter(llama, tmp_path / "a", 0, **{"target_modules": ["q_proj"]} | keys)
    with raises("FAILED_PRECONDITION", problem):
        load(tmp_path / "base", a=tmp_path / "a")


def test_files_that_do_not_fit(llama, tmp_path):
    with_adapter(llama, tmp_path / "a", 0, target_modules=["q_proj"])
    file = tmp_path / "a/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = min(tensors)
    for damage, problem in (
        (lambda: save_file(tensors | {first: torch.ones(4, 65)}, file), r"takes factors \[r, 64\]"),
        (lambda: save_file({first: tensors[first]}, file), "takes factors"),
        (lambda: save_file(tensors | {first: tensors[first] / 0}, file), "not finite"),
        (lambda: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        (lambda: edit_json(tmp_path / "a/adapter_config.json", {"peft_type": "IA3"}), "peft_type"),
    ):
        damage()
        with raises("FAILED_PRECONDITION", problem):
            load(tmp_path / "base", a=tmp_path / "a")
    with raises("NOT_FOUND", "adapter .* has no adapter_config.json"):
        load(tmp_path / "base", a=tmp_path / "base")
