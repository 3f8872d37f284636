"""SmolLM2 through the gateway, against transformers in process and llama.cpp's server."""

import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from tests.benchmarks import llama_cpp
from tests.benchmarks.common import Row, concurrently, median_seconds, serve_smol, words
from tests.support.causal_lms import SMOL

ROUNDS = {1: 5, 16: 1}  # by the number of streams
TARGETS = {1: 1.0, 16: 1.5}


@dataclass
class Result:
    rate: float  # tokens a second
    equal: int  # outputs that are Baton's, token for token


def workload(streams):
    """(prompt, max_tokens). With the template, prompts have 45 to 165 tokens."""
    lengths = random.Random(0)
    sizes = [(lengths.randint(5, 125), lengths.randint(16, 112)) for _ in range(streams)] if streams > 1 else [(20, 64)]
    return [(f"Write a long story with these words: {words(n, seed)}", most) for seed, (n, most) in enumerate(sizes)]


def padded(model, requests):
    """Every row stays in the batch until the longest has ended."""
    width, pad = max(len(ids) for ids, _ in requests), model.config.pad_token_id
    batch = torch.tensor([[pad] * (width - len(ids)) + ids for ids, _ in requests])
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in requests])
    rows = model.generate(batch, attention_mask=mask, max_new_tokens=max(most for _, most in requests), do_sample=False)
    return [row[width : width + most].tolist() for row, (_, most) in zip(rows, requests, strict=True)]


def continuous(manager, requests):
    names = [manager.add_request(ids, max_new_tokens=most) for ids, most in requests]
    results = {result.request_id: result for result in (manager.get_result(timeout=600) for _ in requests)}
    return [results[name].generated_tokens for name in names]


def served(address, requests):
    options = [{"prompt": prompt, "max_tokens": most, "temperature": 0} for prompt, most in requests]
    return [result.token_ids for result in concurrently(address, options, len(options))]


def race(address, peers, requests, ids, rounds):
    """Baton's tokens a second, and for each peer its own and the number of its outputs that equal Baton's."""
    expected = served(address, requests)
    tokenized = [(row, len(tokens)) for row, tokens in zip(ids, expected, strict=True)]
    written = {}

    def run_peer(name):
        written[name] = peers[name](tokenized)

    actions = [partial(served, address, requests), *(partial(run_peer, name) for name in peers)]
    ours_s, *others_s = median_seconds(*actions, rounds=rounds)
    results = {}
    for name, seconds in zip(peers, others_s, strict=True):
        equal = sum(own == wanted for own, wanted in zip(written[name], expected, strict=True))
        results[name] = Result(sum(map(len, written[name])) / seconds, equal)
    return sum(map(len, expected)) / ours_s, results


def row_for(library, streams, ours, results, target=None):
    """Against the fastest of a library's ways to run."""
    ways = [f"{own.rate:.1f} for {name} ({own.equal} of {streams} outputs equal)" for name, own in results.items()]
    fastest = max(own.rate for own in results.values())
    measure = f"Tokens per second, {streams} stream{'s' * (streams > 1)} / {library}"
    return Row(measure, ours / fastest, f"{ours:.1f} against {' and '.join(ways)}", at_least=target)


def measure():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model, paged = (AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32) for _ in range(2))
    with ExitStack() as stack:
        address = stack.enter_context(serve_smol("--no-cache")).address
        manager = stack.enter_context(
            paged.continuous_batching_context_manager(
                GenerationConfig(do_sample=False, eos_token_id=model.config.eos_token_id),
                continuous_batching_config=ContinuousBatchingConfig(
                    page_size=32, num_blocks=256, max_batch_tokens=256, allow_block_sharing=False
                ),
            )
        )
        own_ways = {"padded `generate`": partial(padded, model), "its own batching": partial(continuous, manager)}
        llama_ways = {}
        if program := shutil.which("llama-server"):
            path = llama_cpp.convert(model)
            llama_ways["its defaults"] = stack.enter_context(llama_cpp.server(program, path))

        for streams, target in TARGETS.items():
            if program and streams > 1:  # by default it runs only four streams at once
                slotted = llama_cpp.server(program, path, "--parallel", str(streams))
                llama_ways[f"{streams} slots"] = stack.enter_context(slotted)
            requests = workload(streams)
            chats = [[{"role": "user", "content": prompt}] for prompt, _ in requests]
            ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            ours, results = race(address, own_ways | llama_ways, requests, ids, ROUNDS[streams])
            for name in own_ways:  # a near tie may part a few. llama.cpp's float16 state parts more
                assert results[name].equal > streams / 2, "transformers writes other tokens"
            yield row_for("transformers", streams, ours, {name: results[name] for name in own_ways}, target)
            if program:
                yield row_for("llama.cpp", streams, ours, {name: results[name] for name in llama_ways}, 1.0)
            if program and streams == 1:
                yield from more_ways_for_one_stream(program, model, llama_ways, requests, ids)


def more_ways_for_one_stream(program, model, llama_ways, requests, ids):
    """Baton keeps these weights in float16, so llama.cpp gets that too. It then also rounds each product's input."""
    with (
        serve_smol("--no-cache", "--speculate", 8) as speculating,
        llama_cpp.server(program, llama_cpp.convert(model, "float16")) as halved,
    ):
        ours, results = race(speculating.address, llama_ways | {"float16": halved}, requests, ids, ROUNDS[1])
    in_float16 = {"its defaults": results.pop("float16")}
    yield row_for("llama.cpp, with `--speculate 8`", 1, ours, results, 1.0)
    yield row_for("llama.cpp in float16, with `--speculate 8`", 1, ours, in_float16)
