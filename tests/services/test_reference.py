"""The model against what the publisher's code computes, and against transformers and diffusers."""

import json

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from safetensors.torch import load_file, save_file
from transformers import HunYuanMoEV1Config, HunYuanMoEV1ForCausalLM

from baton_services.models import flow
from baton_services.models.hunyuan_image3 import rope
from tests.support import cases
from tests.support.cases import CASES, assert_close, psnr
from tests.support.in_process import InProcess, last_logits
from tests.support.random_model import write_random_checkpoint


def record(module):
    outputs = []
    module.register_forward_hook(lambda module, inputs, output: outputs.append(output.to("cpu", copy=True)))
    return outputs


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    stack = InProcess(cases.checkpoint_for(name, tmp_path), CASES[name]["request"].get("pipeline"))
    expected, tensors = CASES[name]["expected"], cases.tensors_of(name)
    logits = record(stack.ar.lm_head)
    work = stack.work(**cases.options_for(name))
    written = stack.write(work)
    assert written.token_ids == expected.get("appended_ids", [])
    if "prompt_ids" in expected:
        assert work.ar.prompt.ids == expected["prompt_ids"]
        assert_close(logits[0][0], tensors["first_logits"])
    else:
        assert not logits
    if work.dit:
        assert written.rows == expected["prefix_ids"]
        velocities = record(stack.dit.final_layer)
        job = stack.dit_job(work, written)
        assert psnr(stack.draw(job), cases.picture_of(name)) >= 60
        assert_close(velocities[0], tensors["first_velocity"])
        assert_close(job.results[0], tensors["latents"])
        positions = rope.image_positions(len(expected["prefix_ids"][0]), stack.dit.leading, job.batch_key)
        assert positions.tolist() == tensors["positions"][-len(positions) :].tolist()
        for placed in written.job.rows[0].features:
            positions = stack.ar.image_positions(placed.start, placed.feature.views)
            assert positions.tolist() == tensors["positions"][placed.start : placed.stop].tolist()


def test_the_layers_one_by_one():
    stack, tensors = InProcess(cases.CHECKPOINT, "hunyuan_image3_dit"), cases.tensors_of("direct")
    layers = stack.dit.model.layers
    seen = {"layer0_attention": layers[0].self_attn.o_proj, "layer0_output": layers[0], "last_layer_output": layers[-1]}
    seen = {name: record(module) for name, module in seen.items()}
    assert_close(stack.denoise(stack.dit_job(stack.work(**cases.options_for("direct")))), tensors["latents"])
    for name, (prefix, first_step, *_) in seen.items():
        assert_close(torch.cat([prefix.chunk(2)[0], first_step.chunk(2)[0]]), tensors[name])


def test_nothing_depends_on_the_token_ids(tmp_path):
    """The same model, with its special tokens in reverse order."""
    definition = json.loads((cases.checkpoint_copy(tmp_path) / "tokenizer.json").read_text())
    added = definition["added_tokens"]
    first, last = added[0]["id"], added[-1]["id"]
    cases.edit_json(
        tmp_path / "tokenizer.json", {"added_tokens": [t | {"id": first + last - t["id"]} for t in added[::-1]]}
    )
    for shard in tmp_path.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name in tensors.keys() & {"model.wte.weight", "lm_head.weight"}:
            tensors[name][first : last + 1] = tensors[name][first : last + 1].flip(0)
        save_file(tensors, shard)
    stack = InProcess(tmp_path)
    latents = stack.denoise(stack.dit_job(stack.work(**cases.options_for("think-auto"))))
    assert_close(latents, cases.tensors_of("think-auto")["latents"])


@torch.inference_mode()
def test_text_logits_of_another_size_equal_transformers_hunyuan_moe(tmp_path):
    """On text, where y equals x, the backbone is HunYuan-MoE. 700 tokens also cross a prefill chunk."""
    sizes = {"vocab_size": 700, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    sizes |= {"num_key_value_heads": 3, "num_experts": 5, "moe_topk": 2, "max_position_embeddings": 999}
    own = {"attention_head_dim": 24, "num_shared_expert": 1, "moe_intermediate_size": 40, "patch_embed_hidden_dim": 32}
    ours = write_random_checkpoint(tmp_path, 256, rope_theta=500, **sizes, **own)
    rotary = {"rope_type": "default", "rope_theta": 500.0}
    reference = HunYuanMoEV1ForCausalLM(
        HunYuanMoEV1Config(head_dim=24, intermediate_size=40, rope_parameters=rotary, **sizes)
    )
    theirs = {
        "model.embed_tokens.weight": ours["model.wte.weight"],
        "model.norm.weight": ours["model.ln_f.weight"],
    } | ours
    for layer in ("model.layers.0.", "model.layers.1."):
        q, k, v = ours[f"{layer}self_attn.qkv_proj.weight"].view(3, 4, 24, 96).split([2, 1, 1], dim=1)
        theirs |= {
            f"{layer}self_attn.{n}_proj.weight": w.reshape(-1, 96) for n, w in zip("qkv", (q, k, v), strict=True)
        }
        up, gate = ours[f"{layer}mlp.shared_mlp.gate_and_up_proj.weight"].chunk(2)
        theirs |= {f"{layer}mlp.shared_mlp.up_proj.weight": up, f"{layer}mlp.shared_mlp.gate_proj.weight": gate}
        experts = [f"{layer}mlp.experts.{e}." for e in range(5)]
        theirs[f"{layer}mlp.experts.gate_up_proj"] = torch.stack(
            [ours[f"{e}gate_and_up_proj.weight"].roll(40, 0) for e in experts]
        )
        theirs[f"{layer}mlp.experts.down_proj"] = torch.stack([ours[f"{e}down_proj.weight"] for e in experts])
    assert not reference.load_state_dict(theirs, strict=False).missing_keys

    ids = torch.randint(700, (700,), generator=torch.Generator().manual_seed(0))
    assert_close(last_logits(InProcess(tmp_path).ar, [ids.tolist()])[0], reference.eval()(ids[None]).logits[0, -1])


@pytest.mark.parametrize(("steps", "shift"), [(1, 3.0), (8, 3.0), (50, 7.0)])
def test_the_schedule_equals_diffusers(steps, shift):
    reference = FlowMatchEulerDiscreteScheduler(shift=shift)
    reference.set_timesteps(sigmas=[1 - i / steps for i in range(steps)])
    assert flow.schedule(steps, shift) == pytest.approx(reference.sigmas.tolist(), abs=1e-6)
