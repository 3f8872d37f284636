"""`--compile` for the families in diffusers' layout."""

from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from structlog.testing import capture_logs
from torch._dynamo.utils import counters

from baton_services.backends.checked import Backends
from baton_services.backends.compiling import compile_function
from baton_services.stages.dit.scheduler import Scheduler
from tests.support.cases import psnr
from tests.support.in_process import InProcess
from tests.support.pipelines import FAMILIES, cases_for, draw, save_lora

_COMPILE = torch.compile


def compiled_stack(monkeypatch, folder, backend, **keys):
    torch.compiler.reset()
    compile_function.cache_clear()
    monkeypatch.setattr(torch, "compile", partial(_COMPILE, backend=backend))
    stack = InProcess(folder, compile=True, backends=(backends := Backends()), **keys)
    assert stack.dit
    return stack, backends


@torch.inference_mode()
def draw_together(stack, cases):
    jobs, scheduler = [stack.dit_job(stack.work(**case)) for case in cases], Scheduler(stack.runner, 8)
    while running := [job for job in jobs if not job.finished]:
        scheduler.step(running, [])
    assert [job.error for job in jobs] == [None] * len(jobs)
    return [stack.runner.decode(job.results[0]) for job in jobs]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_warm_ups_graphs_draw_any_batch_as_diffusers_does(monkeypatch, pipelines, name):
    """With traced graphs. `make test-gpu` generates their kernels, on any device."""
    pipeline, folder = pipelines(name)
    runs = []

    def counting(graph, inputs):
        traced = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: runs.append(1) or traced(*arguments)

    counters.clear()
    stack, backends = compiled_stack(monkeypatch, folder, counting)
    assert backends.running["blocks"] == "compiled"
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (4 if name == "flux" else 2, {})
    cases = [*cases_for(name), {"prompt": "a", "seed": 1, "steps": 2, "size": "32x32"}]
    with torch.compiler.set_stance("fail_on_recompile"):
        runs.clear()
        for case, picture in zip(cases, draw_together(stack, cases), strict=True):
            assert psnr(picture, draw(pipeline, **case)) >= 60
    assert len(runs) >= stack.dit.depth * max(case["steps"] for case in cases)


def test_an_adapter_applies_to_a_compiled_model(monkeypatch, tmp_path):
    tuned, case = save_lora("z_image", tmp_path), cases_for("z_image")[1]
    stack, _ = compiled_stack(monkeypatch, tmp_path / "base", "eager", adapters={"ink": str(tmp_path / "lora")})
    assert psnr(stack.draw(stack.dit_job(stack.work(**case), scales={"ink": 1.0})), draw(tuned, **case)) >= 60


def test_an_adapter_of_one_block_leaves_the_others_compiled(monkeypatch, pipelines, tmp_path):
    (pipeline, folder), case = pipelines("qwen_image"), cases_for("qwen_image")[1]
    layer = "transformer.transformer_blocks.1.attn.to_q"
    factors = {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.eye(32, 2)}
    save_file(factors, tmp_path / "ink.safetensors")
    stack, _ = compiled_stack(monkeypatch, folder, "eager", adapters={"ink": str(tmp_path / "ink.safetensors")})
    with torch.compiler.set_stance("fail_on_recompile"):
        plain, inked = (stack.draw(stack.dit_job(stack.work(**case), scales=own)) for own in (None, {"ink": 1.0}))
    assert psnr(plain, draw(pipeline, **case)) >= 60 > psnr(plain, inked)


def wrong(graph, inputs):
    return lambda *arguments: [1.01 * output for output in graph(*arguments)]


def broken(graph, inputs):
    raise OSError("no C++ compiler")


@pytest.mark.parametrize(("backend", "problem"), [(wrong, "differs from the plain one"), (broken, "no C++ compiler")])
def test_a_compiler_that_is_wrong_or_broken_is_not_used(monkeypatch, pipelines, backend, problem):
    (pipeline, folder), case = pipelines("z_image"), cases_for("z_image")[0]
    with capture_logs() as records:
        stack, backends = compiled_stack(monkeypatch, folder, backend)
    assert backends.running["blocks"] == "plain"
    assert [problem in record["problem"] for record in records if record.get("job") == "blocks"] == [True]
    assert psnr(stack.draw(stack.dit_job(stack.work(**case))), draw(pipeline, **case)) >= 60
