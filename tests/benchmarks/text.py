"""SmolLM2 through the gateway, against transformers in process and llama.cpp's server."""

import random
import shutil
from contextlib import ExitStack
from functools import partial

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from tests.benchmarks import llama_cpp
from tests.benchmarks.common import Row, concurrently, median_seconds, serve_smol, words
from tests.support.causal_lms import SMOL

ROUNDS = 2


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
        peers = {"generate": partial(padded, model), "continuous batching": partial(continuous, manager)}
        if program := shutil.which("llama-server"):
            peers["llama.cpp"] = stack.enter_context(llama_cpp.server(program, model, 16))

        for streams, target in ((1, 1.0), (16, 1.5)):
            requests = workload(streams)
            chats = [[{"role": "user", "content": prompt}] for prompt, _ in requests]
            ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            expected = served(address, requests)
            tokenized = [(row, len(tokens)) for row, tokens in zip(ids, expected, strict=True)]

            def checked(run, tokenized=tokenized, expected=expected):
                same = sum(a == b for a, b in zip(run(tokenized), expected, strict=True))
                assert same > len(expected) / 2, "a peer writes other tokens"  # a near tie may part a few

            actions = [partial(served, address, requests), *(partial(checked, run) for run in peers.values())]
            ours, *others = (sum(map(len, expected)) / s for s in median_seconds(*actions, rounds=ROUNDS))
            rates = dict(zip(peers, others, strict=True))
            name = f"Tokens per second, {streams} stream{'s' * (streams > 1)}"
            detail = (
                f"{ours:.1f} against {others[0]:.1f} for padded `generate` and {others[1]:.1f} for its own batching"
            )
            yield Row(f"{name} / transformers", ours / max(others[:2]), detail, at_least=target)
            if program:
                yield Row(
                    f"{name} / llama.cpp", ours / rates["llama.cpp"], f"{ours:.1f} against {rates['llama.cpp']:.1f}"
                )
