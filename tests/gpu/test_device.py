"""bfloat16 on $DEVICE, in this process, against the reference cases."""

import pytest
import torch

from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.runtime.device import use
from tests.support import cases
from tests.support.cases import CASES, CHECKPOINT, psnr
from tests.support.gpu import DEVICE, LEAST_PSNR
from tests.support.in_process import InProcess, prefix_state, rows_on

MOST_LOGIT_ERROR = 0.05


def on_the_device(folder, pipeline=None):
    use(torch.device(DEVICE, 0))
    return InProcess(folder, pipeline, torch.bfloat16, DEVICE)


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
        assert psnr(stack.draw(stack.dit_job(work, written)), cases.picture_of(name)) >= LEAST_PSNR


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
