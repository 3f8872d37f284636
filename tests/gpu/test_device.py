"""bfloat16 on $DEVICE, in this process, against the reference cases."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from baton import Client
from baton.config.checkpoint import MINIATURE, Checkpoint
from baton.v1.stage_pb2 import ArWork, Sampling
from baton_services.backends.checked import Backends
from baton_services.backends.sampling import sample_on_host
from baton_services.kv import graphs
from baton_services.kv.features import Feature, Placeholder
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import BLOCK_SIZE, LoraSelection, Row
from baton_services.kv.store import KvStore
from baton_services.models import load_model
from baton_services.runtime.device import use
from baton_services.stages.ar.backends import choose_backends
from baton_services.transfer.copies import Download
from baton_services.weights.build import BuildConfig
from tests.services.test_causal_lm import SERVED
from tests.support import cases, simulated_cuda
from tests.support.ar_bench import Bench
from tests.support.cases import CASES, CHECKPOINT, psnr
from tests.support.causal_lms import tiny_causal_lm, tiny_config
from tests.support.gpu import DEVICE, LEAST_PSNR
from tests.support.in_process import InProcess, last_logits, prefix_state, rows_on, tokens_of
from tests.support.pipelines import saved
from tests.support.processes import running, use_fork_server

MOST_LOGIT_ERROR = 0.05
FAST = {"attention": "triton", "decode graphs": "cuda", "sampling": "device"}
TWO_GPUS = pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.device_count() < 2, reason="needs two GPUs")
ONLY_ON_A_GPU = pytest.mark.skipif(DEVICE == "cpu", reason="a CPU keeps the plain back ends")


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
        store, graphs = stack.store, stack.store.graphs
        store.graphs = None  # a replay would not call the hook
        stack.ar.lm_head.register_forward_hook(lambda module, inputs, output: logits.extend(output.float().cpu()))
        stack.write(work, store)
        store.graphs = graphs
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
    stack.store.graphs = None  # a replay calls no hook
    for model in (stack.ar, stack.dit):
        model.model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        model.model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    row.needs_logits = True
    stack.store.reserve(row)
    outputs = [forward(stack.ar, stack.store, [Span(row, *span)]) for span in ((0, 20), (20, 39), (39, 40))]
    assert outputs[-1].logits[row].isfinite().all()
    rows = rows_on(stack.dit, [prefix_state(stack.dit, row.ids)], (4, 4))
    assert stack.dit.blocks(torch.randn(1, 17, 64).to(DEVICE, torch.bfloat16), rows).isfinite().all()


def writing(lengths, **options):
    """Requests with prompts of these lengths, which go on until `max_tokens`."""
    works = []
    for seed, length in enumerate(lengths):
        ids = torch.randint(500, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
        sampling = Sampling(**{"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": seed} | options)
        works.append(ArWork(prompt={"ids": ids}, script=[{"sample": {}}], sampling=sampling, max_tokens=6))
    return works


def logits_of_decoding(model, store, lengths=(40, 3, 17, 30, 21)):
    """Rows leave one by one, so the steps have several buckets, and padding. The last row adds a run of tokens."""
    generator, logits = torch.Generator().manual_seed(0), []
    store.state.fill_(torch.nan)
    rows = [Row(torch.randint(500, (length,), generator=generator).tolist()) for length in lengths]
    while rows:
        for row in rows:
            row.needs_logits = True
            store.reserve(row)
        spans, before = [Span(row, row.num_computed_tokens, len(row.ids)) for row in rows], store.state.nan_to_num()
        outputs = forward(model, store, spans)
        changed = (store.state.nan_to_num() != before).transpose(0, 2).flatten(1).any(1)[: store.capacity * BLOCK_SIZE]
        own_slots = [span.row.slot(position) for span in spans for position in range(span.start, span.stop)]
        assert changed.nonzero().flatten().tolist() == sorted(own_slots)
        logits += [outputs.logits[row] for row in rows]
        store.release(rows.pop(0))
        for row in rows:
            row.ids += torch.randint(500, (3 if row is rows[-1] else 1,), generator=generator).tolist()
    return torch.stack(logits)


@ONLY_ON_A_GPU
@pytest.mark.parametrize("model_type", ["hunyuan", "llama", "gpt2", "gemma2", "gemma4_text"])
@torch.inference_mode()
def test_the_fast_back_ends_are_chosen_and_decode_as_the_plain_ones_do(tmp_path, model_type):
    folder, dtype, most_error = MINIATURE, torch.bfloat16, MOST_LOGIT_ERROR
    if model_type != "hunyuan":  # sharp attention on random weights magnifies rounding
        folder, dtype, most_error = tmp_path, torch.float32, 1e-3
        tiny_causal_lm(tiny_config(model_type, **SERVED[model_type])).save_pretrained(folder)
    use(torch.device(DEVICE, 0))
    build = BuildConfig("ar", False, torch.device(DEVICE, 0), dtype)
    model = load_model(Checkpoint(str(folder)), build).model
    store = KvStore(model, 16)
    choose_backends(model, store, 4, build.backends)
    assert build.backends.running.items() >= FAST.items()
    fast, plain = logits_of_decoding(model, store), logits_of_decoding(model, KvStore(model, 16))
    assert (fast - plain).std() <= most_error * plain.std()


@ONLY_ON_A_GPU
@torch.inference_mode()
def test_a_decode_step_is_replayed_and_waits_once_for_the_plain_samplers_tokens():
    model = on_the_device(MINIATURE).ar
    works = writing((20, 33, 50), repetition_penalty=1.2, logprobs=2)
    fast = Bench(model, cached_blocks=0, max_batch=4, backends=Backends())
    jobs = [fast.add(work) for work in works]
    fast.step()
    passes = len(fast.passes)
    try:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            fast.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(fast.passes) == passes
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 5
    plain = Bench(model, cached_blocks=0, max_batch=4, backends=Backends())
    plain.scheduler._sample = sample_on_host
    assert [tokens_of(job) for job in jobs] == [tokens_of(job) for job in plain.run(*works)]


@ONLY_ON_A_GPU
@torch.inference_mode()
def test_adapters_inserts_and_hidden_states_run_eagerly():
    stack, passes = on_the_device(MINIATURE), []
    store, given = stack.store, Feature(b"", 1, embeddings=torch.ones(1, stack.ar.width, device=DEVICE))
    stack.ar.model.register_forward_hook(lambda *_: passes.append(1))
    rows = [Row([1]), Row([1], loras=LoraSelection({"ink": 1.0})), Row([1], features=[Placeholder(0, given)]), Row([1])]
    rows[-1].hidden_from = 0
    for eager_so_far, row in enumerate(rows):
        store.reserve(row)
        forward(stack.ar, store, [Span(row, 0, 1)])
        assert len(passes) == eager_so_far


@ONLY_ON_A_GPU
@torch.inference_mode()
def test_a_model_that_makes_the_host_wait_decodes_eagerly():
    stack = on_the_device(MINIATURE)
    stack.ar.model.ln_f.register_forward_hook(lambda module, inputs, output: output * output.isfinite().all().item())
    assert logits_of_decoding(stack.ar, stack.store).isfinite().all()
    assert stack.backends.items() >= (FAST | {"decode graphs": "plain"}).items()


@ONLY_ON_A_GPU
@torch.inference_mode()
def test_a_graph_with_a_stale_input_fails_its_check(monkeypatch):
    load = graphs._RankGraphs.load

    def load_elsewhere(own, *arguments):
        own.kept = [*getattr(own, "kept", ()), own._numbers]  # so that a real graph still reads valid indexes
        own._numbers = own._numbers.clone()
        load(own, *arguments)

    monkeypatch.setattr(graphs._RankGraphs, "load", load_elsewhere)
    stack = on_the_device(MINIATURE)
    assert stack.store.graphs is None
    assert stack.backends.items() >= (FAST | {"decode graphs": "plain"}).items()


@TWO_GPUS
def test_a_new_thread_waits_for_a_download_on_that_device():
    download = Download(torch.arange(4.0, device="cuda:1"))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(download.wait).result().tolist() == [0, 1, 2, 3]
        assert thread.submit(torch.empty, 1, device="cuda").result().device.index == 1


@TWO_GPUS
def test_two_ranks_replay_their_decode_steps():
    """Each token's log-probability is held against float32 on the CPU, given the tokens before it."""
    if simulated_cuda.is_installed():
        use_fork_server()
    flags = ["--pipeline=hunyuan_image3_ar", "--device", DEVICE, "--dtype=bfloat16", "--tensor-parallel=2"]
    prompts, exact = ["a cat", "a dog in the snow", "a fox"], InProcess(CHECKPOINT, "hunyuan_image3_ar")
    with running("serve", CHECKPOINT, *flags, "--max-batch=3") as served, Client(served.address) as client:
        [replica] = client.models()[0].replicas
        assert replica.backends.items() >= FAST.items()
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(partial(client.generate, max_tokens=8, seed=0, logprobs=0), prompts))
    for prompt, result in zip(prompts, results, strict=True):
        ids, tokens = list(exact.work(prompt).ar.prompt.ids), result.token_ids
        logits = last_logits(exact.ar, [ids + tokens[:count] for count in range(len(tokens))])
        errors = torch.tensor([each.logprob for each in result.logprobs]) - logits.log_softmax(1)[:, tokens].diag()
        assert errors.abs().mean() <= MOST_LOGIT_ERROR * logits.std()


@ONLY_ON_A_GPU
def test_glm_images_prior_is_replayed_with_its_position_ids(tmp_path):
    saved("glm_image", tmp_path)
    use(torch.device(DEVICE, 0))
    exact, stack, passes = InProcess(tmp_path), InProcess(tmp_path, device=DEVICE), []
    work, store = exact.work("a cat", seed=1, size="64x64"), stack.store
    stack.ar.network.register_forward_hook(lambda *_: passes.append(1))
    assert stack.write(work, store).token_ids == exact.write(work).token_ids
    assert len(passes) <= 1  # the prefill
