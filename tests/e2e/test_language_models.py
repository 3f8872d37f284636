"""Real weights behind one gateway, against transformers' own `generate`."""

import asyncio
import json
from functools import cache

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton import AsyncClient, Client
from tests.support.cases import assert_close, raises
from tests.support.causal_lms import GPT2, SMOL, save_forced_lm, sentencepiece_tokenizer
from tests.support.processes import baton, running, wait_for
from tests.support.web import openai_client, send

STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. "
PROMPTS = [("What is the capital of France?", 12), ("Hi", 5), (STORY * 17, 10), ("雪 means snow, and 🦊 means", 14)]
CHAINS = [  # what the model `forced` writes after each token
    "<0x31> <0x0A> <0xBB> ▁word </s>",
    "<0x3E> <think> ▁Hm </think> ▁Hello <0xF0> <0x9F> <0xA6> <0x8A> <|user|> ▁more </s>",
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    small = {"kv_size": "32MiB", "max_batch": 3}  # 448 of GPT-2's tokens
    models = {"smol": {"model": SMOL}, "gpt2": {"model": GPT2, "stages": {"ar": small}}}
    tokenizer = sentencepiece_tokenizer(["▁word", "▁Hm", "▁Hello", "▁more"], ["<think>", "</think>", "<|user|>"])
    forced = tmp_path_factory.mktemp("forced")
    save_forced_lm(forced, tokenizer, CHAINS, pad_token_id=0, bos_token_id=1, eos_token_id=0)  # the tokenizer's is 2
    models["forced"] = {"model": str(forced)}
    (path := tmp_path_factory.mktemp("stack") / "stack.yaml").write_text(
        yaml.safe_dump({"version": 1, "models": models}, sort_keys=False)
    )
    with running("serve", "--config", path, "--dtype", "float32", "--threads", 1, "--http-port", 0) as stack:
        yield stack


@pytest.fixture(scope="module")
def reference():
    """By a model's name: transformers' tokenizer and model."""
    return cache(
        lambda name: (AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
    )


@pytest.fixture
def address(served):
    return served.address


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected


@pytest.mark.parametrize(("alias", "name"), [("smol", SMOL), pytest.param("gpt2", GPT2, marks=pytest.mark.slow)])
def test_greedy_output_equals_transformers_alone_in_a_batch_and_from_the_cache(client, address, reference, alias, name):
    tokenizer, model = reference(name)
    requests = [{"prompt": prompt, "max_tokens": most} for prompt, most in PROMPTS]
    requests.append({"prompt": "Say no. Say no. Say no.", "max_tokens": 8, "repetition_penalty": 1.8})

    async def together():
        async with AsyncClient(address) as others:
            noise = others.generate("Once", model=alias, temperature=1, top_p=0.9, max_tokens=12)
            calls = (others.generate(**request, model=alias, cache_salt="batch") for request in requests)
            return (await asyncio.gather(noise, *calls))[1:]

    for request, batched in zip(requests, asyncio.run(together()), strict=True):
        chat = [{"role": "user", "content": request["prompt"]}]
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(request["prompt"], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        theirs = model.generate(
            **inputs,
            max_new_tokens=request["max_tokens"],
            repetition_penalty=request.get("repetition_penalty", 1.0),
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = theirs.sequences[0, length:].tolist()
        alone = client.generate(**request, model=alias, logprobs=2)
        cached = client.generate(**request, model=alias)
        assert alone.token_ids == batched.token_ids == cached.token_ids == expected
        assert alone.text == tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert alone.finish_reason == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")
        assert (cached.usage.prompt_tokens, cached.usage.cached_tokens) == (length, length - 1)
        for entry, token, logprobs in zip(
            alone.logprobs, expected, torch.cat(theirs.logits).log_softmax(1), strict=True
        ):
            assert (entry.text, entry.logprob) == (
                tokenizer.decode(token),
                pytest.approx(logprobs[token].item(), abs=1e-3),
            )
            assert [other.token_id for other in entry.top] == logprobs.topk(2).indices.tolist()


def test_a_follow_up_turn_reuses_the_whole_conversation(client):
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    first = client.generate(messages=messages)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Spain?"}]
    second = client.generate(messages=messages, max_tokens=10)
    assert ("Rome" in first.text, "Madrid" in second.text) == (True, True)
    assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.completion_tokens - 1


def test_stop_strings_and_stop_tokens_end_the_text_and_free_the_worker(client):
    options = {"prompt": "The capital of France is", "model": "gpt2"}
    whole = client.generate(**options, max_tokens=8)
    assert whole.text.startswith(" the capital of the French Republic")
    stopped = client.generate(**options, stop=["never", "he Fren"])
    assert (stopped.text, stopped.finish_reason, stopped.token_ids) == (
        " the capital of t",
        "stop",
        whole.token_ids[:5],
    )
    assert (stopped.usage.cached_tokens, [stage.run_s > 0 for stage in stopped.timings.stages]) == (4, [True])
    wait_for(lambda: not client.models()[1].replicas[0].running, seconds=5)
    assert client.generate(**options, stop="of them", max_tokens=4).text == " the capital of the"
    by_token = client.generate(**options, stop_token_ids=[whole.token_ids[2]])
    assert (by_token.text, by_token.finish_reason, by_token.token_ids) == (" the capital", "stop", whole.token_ids[:3])


def test_each_model_has_its_own_tasks_and_limits(client):
    assert [(m.alias, m.pipeline, m.tasks, m.limits.context_tokens) for m in client.models()] == [
        ("smol", "causal_lm", ["text", "chat", "embed"], 8192),
        ("gpt2", "causal_lm", ["text", "embed"], 448),
        ("forced", "causal_lm", ["text", "chat", "embed"], 512),
    ]
    with raises("NOT_FOUND", "serves smol, gpt2"):
        client.generate("hi", model="gpt3")
    for problem, options in {
        "does not do the task chat": {"messages": [{"role": "user", "content": "hi"}]},
        "no chat template": {"system": "Be kind", "prompt": "hi"},
    }.items():
        with raises("INVALID_ARGUMENT", problem, field=next(iter(options))):
            client.generate(**options, model="gpt2")
    with raises("INVALID_ARGUMENT", "the limit is 448", field="prompt"):
        client.generate(STORY * 30, model="gpt2")
    with raises("INVALID_ARGUMENT", "kv_size", field="max_tokens"):
        client.generate("hi", model="gpt2", max_tokens=448)
    full = client.generate(STORY * 26, model="gpt2", stop_token_ids=[], top_k=1)
    assert (full.usage.prompt_tokens + full.usage.completion_tokens, full.finish_reason) == (448, "length")


def test_the_command_line_has_the_sampling_flags(client, address):
    flags = (
        "--temperature 1.5 --top-k 40 --top-p 0.9 --min-p 0.01 --seed 3 --max-tokens 6 --logprobs 0 --stop zz --json"
    )
    printed = json.loads(baton("generate", "Once", "--target", address, *flags.split()).stdout)
    options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "max_tokens": 6}
    same, other = (client.generate("Once", seed=seed, **options) for seed in (3, 4))
    assert [entry["token_id"] for entry in printed["logprobs"]] == same.token_ids != other.token_ids


@pytest.mark.parametrize(("alias", "name"), [pytest.param("smol", SMOL, marks=pytest.mark.slow), ("gpt2", GPT2)])
@torch.inference_mode()
def test_ids_embeddings_hidden_states_and_vectors_equal_transformers(client, reference, alias, name):
    tokenizer, model = reference(name)
    options, prompt = {"model": alias, "max_tokens": 6}, "The capital of Italy is"
    bare = ids = tokenizer(prompt)["input_ids"]
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
            "input_ids"
        ]
    expected, embed = client.generate(prompt, **options, outputs="hidden_states"), model.get_input_embeddings()
    for same in (
        {"prompt_token_ids": ids},
        {"prompt_embeds": embed(torch.tensor(ids))},
        {"prompt_embeds": embed(torch.tensor(bare)), "add_special_tokens": True},
        {"prompt": f"{prompt} Rome, they say", "truncate_prompt_tokens": len(bare), "truncation_side": "right"},
    ):
        result = client.generate(**same, **options)
        assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
    assert client.generate(prompt, add_special_tokens=False, **options).usage.prompt_tokens == len(bare)

    def hidden(ids):
        return model.base_model(torch.tensor([ids])).last_hidden_state[0]

    assert_close(torch.from_numpy(expected.outputs["hidden_states"]), hidden(ids + expected.token_ids[:-1]))
    texts = [prompt, "Hi", STORY * 17]
    states = [hidden(tokenizer(text)["input_ids"]) for text in texts]
    last, mean = torch.stack([own[-1] for own in states]), torch.stack([own.mean(0) for own in states])
    assert_close(torch.from_numpy(client.embed(texts, model=alias).vectors), last)
    pooled = client.embed([bare, *texts[1:]], model=alias, pooling="mean", normalize=True)
    assert_close(torch.from_numpy(pooled.vectors), torch.nn.functional.normalize(mean))
    assert pooled.usage.prompt_tokens == sum(map(len, states))
    cut = client.embed(texts[2], model=alias, truncate_prompt_tokens=9, truncation_side="right")
    assert_close(torch.from_numpy(cut.vectors), states[2][8:9])
    with raises("INVALID_ARGUMENT", "this model takes 1 to", field="inputs[1]"):
        client.embed(["a", STORY * 900], model=alias)


def test_a_follow_up_equals_the_whole_conversation(client):
    questions, options = ["What is the capital of Italy?", "And of Spain?", "Thanks"], {"max_tokens": 12}
    messages, token, seen = [], None, 0
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = client.generate(question, resume=token, resumable=True, cache_salt="resumed", **options)
        whole = client.generate(messages=messages, **options)
        assert (answer.token_ids, answer.usage.prompt_tokens) == (whole.token_ids, whole.usage.prompt_tokens)
        assert (answer.usage.cached_tokens, answer.resumable_s) == (seen, 300)
        messages.append({"role": "assistant", "content": answer.text})
        token, seen = answer.resume_token, answer.usage.prompt_tokens + answer.usage.completion_tokens - 1
    with raises("NOT_FOUND", field="resume"):
        client.generate("Hi", resume=token, model="gpt2")


def test_a_follow_up_after_a_stop_string_starts_where_the_client_stopped(client):
    first = client.generate("1, 2, 3,", model="gpt2", stop=" 6", resumable=True)
    second = client.generate(" and then", model="gpt2", resume=first.resume_token, max_tokens=4)
    assert second.token_ids == client.generate("1, 2, 3, 4, 5, 6 and then", model="gpt2", max_tokens=4).token_ids


def test_an_openai_completion_continues_the_prompt_with_no_chat_template(served, reference):
    tokenizer, model = reference(SMOL)
    ids = tokenizer(prompt := "The capital of France is").input_ids
    expected = tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :])
    with openai_client(served) as api:
        answer = api.completions.create(model="smol", prompt=[prompt, ids], max_tokens=5, logprobs=1)
        chunks = list(api.completions.create(model="smol", prompt=prompt, max_tokens=5, stream=True))
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == [(expected, "length")] * 2
    assert "".join(chunk.choices[0].text for chunk in chunks) == "".join(answer.choices[0].logprobs.tokens) == expected
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2 * len(ids), 10)


def test_a_sentencepiece_models_text_and_logprobs_are_exact(served):
    request = {"model": "forced", "messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 1}
    with openai_client(served) as api:
        [whole] = api.chat.completions.create(**request).choices
        [stopped] = api.chat.completions.create(**request, stop="<|user|>").choices
        chunks = [chunk.choices[0] for chunk in api.chat.completions.create(**request, stream=True)]
        broken, after_cjk = api.completions.create(model="forced", prompt=["1", "雪地犊"], logprobs=3).choices
    assert (whole.message.reasoning_content, whole.message.content, whole.finish_reason) == (
        "Hm",
        "Hello🦊 more",
        "stop",
    )
    assert stopped.message.content == "Hello🦊"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "Hello🦊 more"
    for entries in (whole.logprobs.content, [entry for c in chunks if c.logprobs for entry in c.logprobs.content]):
        assert "".join(entry.token for entry in entries) == "HmHello🦊 more"
        assert [entry.bytes for entry in entries[4:8]] == [[byte] for byte in "🦊".encode()]
        assert all(
            (entry.token, entry.bytes) == (entry.top_logprobs[0].token, entry.top_logprobs[0].bytes)
            for entry in entries
        )
    assert (broken.text, broken.logprobs.tokens) == ("\ufffd\ufffd word", ["\ufffd", "\ufffd", " word", ""])
    assert (after_cjk.text, after_cjk.logprobs.text_offset) == (" more", [0, 0, 5])


def test_a_template_that_the_client_applied_gets_a_notice_or_is_read(served, reference):
    tokenizer, _ = reference(SMOL)
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parse = {"parse_special_tokens": True}
    with openai_client(served) as api:
        chat = api.chat.completions.create(model=SMOL, messages=messages, max_tokens=4)
        read = api.completions.create(model="smol", prompt=prompt, max_tokens=4, extra_body=parse)
        [unread] = api.completions.create(model="smol", prompt=prompt, max_tokens=1).choices
        started = api.completions.create(model="forced", prompt="<s>a<|user|>", extra_body=parse)
    assert (read.choices[0].text, read.choices[0].notices) == (chat.choices[0].message.content, [])
    assert (read.usage.prompt_tokens, chat.model) == (chat.usage.prompt_tokens, "smol")
    assert "<|im_start|>, which stays text. Set parse_special_tokens" in unread.notices[0]
    assert (started.choices[0].text, started.usage.prompt_tokens) == (" more", 3)  # with one start token


def test_the_final_message_is_continued(served, reference):
    tokenizer, model = reference(SMOL)
    messages = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "My favourite is"}]
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=3)[0, ids.shape[1] :])
    body = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 3}
    _, answer = send(served, "/v1/chat/completions", body | {"messages": messages})
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == (expected, ids.shape[1])
    messages[1]["content"] = "🦊"
    _, answer = send(served, "/v1/chat/completions", body | {"messages": messages, "model": "forced"})
    assert answer["choices"][0]["message"]["content"] == " more"
