"""bfloat16 on $DEVICE, against the reference cases and against float32 on the CPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import Client
from baton.config.checkpoint import MINIATURE
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.runtime.device import use
from tests.support import cases
from tests.support.cases import CASES, CHECKPOINT, psnr
from tests.support.in_process import InProcess, prefix_state, rows_on
from tests.support.processes import running

DEVICE = os.environ.get("DEVICE", "cuda")
FOX = {"prompt": "a fox in the snow", "mode": "recaption", "temperature": 0, "size": "64x64", "seed": 1}
# Random weights magnify rounding, and a near tie in a router sends a token to another expert.
LEAST_PSNR, MOST_LOGIT_ERROR = 30, 0.05


def on_the_device(folder, pipeline=None):
    use(torch.device(DEVICE, 0))
    stack = InProcess(folder, pipeline, torch.bfloat16, DEVICE)
    for model in (stack.ar, stack.dit):
        model.group_experts()
    return stack


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    """It is told the reference's tokens, since rounding changes a greedy pick on these weights."""
    stack = on_the_device(cases.checkpoint_for(name, tmp_path), CASES[name]["request"].get("pipeline"))
    expected, work = CASES[name]["expected"], stack.work(**cases.options_for(name))
    if "prompt_ids" in expected:
        logits, wanted = [], cases.tensors_of(name)["first_logits"]
        stack.ar.lm_head.register_forward_hook(lambda module, inputs, output: logits.extend(output.float().cpu()))
        stack.write(work)
        assert (logits[0] - wanted).std() <= MOST_LOGIT_ERROR * wanted.std()
        work.ar.replay[:] = expected["appended_ids"]
    if "width" in expected:
        written = stack.write(work)
        written.handoff.tokens = expected.get("appended_ids", [])
        assert psnr(stack.draw(stack.dit_job(work, written)), cases.picture_of(name)) >= LEAST_PSNR


@pytest.mark.parametrize("flags", [[], ["--compile"], ["--quantize=int8"]], ids=str)
def test_the_served_miniature_draws_as_in_float32_and_reuses_its_state(flags):
    exact = InProcess(MINIATURE)
    written = exact.write(work := exact.work(**FOX))
    wanted = exact.draw(exact.dit_job(work, written))
    with running("serve", "--device", DEVICE, "--dtype=bfloat16", *flags) as served:
        served.wait_for_record("ready", seconds=1200)
        with Client(served.address) as client, ThreadPoolExecutor(4) as pool:
            results = [client.generate(**FOX), *pool.map(lambda _: client.generate(**FOX), range(4))]
    for result in results:
        assert result.token_ids == written.token_ids
        assert psnr(result.images[0].to_pil(), wanted) >= 35
    assert all(result.usage.cached_tokens for result in results[1:])


@pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_draw_the_reference_picture():
    flags = ["--device", DEVICE, "--dtype=bfloat16", "--tensor-parallel=2"]
    with running("serve", CHECKPOINT, *flags) as served, Client(served.address) as client:
        for _ in range(2):  # the second from the prompt cache
            picture = client.generate(**cases.options_for("direct")).images[0].to_pil()
            assert psnr(picture, cases.picture_of("direct")) >= LEAST_PSNR


@pytest.mark.skipif(
    DEVICE == "cpu" or torch.cuda.get_device_capability()[0] not in (9, 10), reason="needs the grouped kernel"
)
@torch.inference_mode()
def test_no_layer_makes_the_host_wait():
    stack, row = on_the_device(CHECKPOINT), Row(list(range(40)))
    for model in (stack.ar, stack.dit):
        model.model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        model.model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    row.needs_logits = True
    stack.store.reserve(row)
    outputs = [forward(stack.ar, stack.store, [Span(row, *span)]) for span in ((0, 20), (20, 39), (39, 40))]
    assert outputs[-1].logits[row].isfinite().all()
    rows = rows_on(stack.dit, [prefix_state(stack.dit, row.ids)], (4, 4))
    assert stack.dit.blocks(torch.randn(1, 17, 64).to(DEVICE, torch.bfloat16), rows).isfinite().all()
