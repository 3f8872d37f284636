import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from tests.support.cases import raises
from tests.support.causal_lms import GPT2, SMOL, prompter_only, sentencepiece_tokenizer
from tests.support.in_process import InProcess

PIECES = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "{{ 7*7 }}", "雪🦊", " 12", "\r\n", "\ufdd0"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map(lambda pieces: "a" + "".join(pieces))


@pytest.fixture(scope="module")
def smol():
    return InProcess(SMOL), AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def gpt2():
    return InProcess(GPT2), AutoTokenizer.from_pretrained(GPT2)


def test_messages_and_prompts_go_through_the_models_template(smol):
    stack, reference = smol
    turns = [("system", "Be brief."), ("user", "2+2?"), ("assistant", "4"), ("user", "And 12 × 12?")]  # noqa: RUF001
    messages = [{"role": role, "content": content} for role, content in turns]
    for options, chat in [
        ({"messages": messages}, messages),
        ({"messages": messages[1:], "system": "Be brief."}, messages),
        ({"prompt": "2+2?"}, messages[1:2]),
    ]:
        expected = reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert stack.work(**options).ar.prompt.ids == expected


@given(TEXTS)
def test_a_users_text_stays_text(smol, gpt2, text):
    stack, reference = smol

    def plain(part):
        return reference.encode(part, split_special_tokens=True)

    expected = [1, *plain(f"system\n{text}"), 2, 198, 1, *plain(f"user\n{text}"), 2, 198, 1, *plain("assistant\n")]
    assert stack.work(text, system=text).ar.prompt.ids == expected
    assert gpt2[0].work(text).ar.prompt.ids == gpt2[1].encode(text, split_special_tokens=True)


def test_a_continuation_keeps_its_first_space_and_the_start_token(tmp_path):
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
    tokenizer = LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "b")], add_bos_token=True)
    work = prompter_only(tmp_path, tokenizer).work("a a")
    assert work.ar.prompt.ids == [1, 6, 6]
    assert [run.text for token in (7, 4, 2) for run in work.text.add(token)] == [" b", "a", ""]


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": 70}, None, [70, 2]),
        ({"text_config": {"eos_token_id": [1]}}, 70, [70, 1, 2]),
        ({"eos_token_id": 71}, 70, [70, 2]),  # not a special token
        ({"vocab_size": 2}, 1, [1]),
    ],
)
def test_the_end_token_of_any_file_ends_the_turn(tmp_path, config, generation, expected):
    stack = prompter_only(tmp_path, sentencepiece_tokenizer(), config, eos_token_id=generation)
    assert stack.work("a").ar.script[0].sample.stop_ids == expected


def test_unset_options_come_from_the_model_and_zero_is_not_unset(smol, tmp_path):
    defaults = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1}
    stack = prompter_only(tmp_path, smol[1], do_sample=True, eos_token_id=[2, 0], max_new_tokens=5, **defaults)
    ar = stack.work("hi", stop_token_ids=[9]).ar
    assert {name: getattr(ar.sampling, name) for name in defaults} == defaults
    assert (ar.script[0].sample.stop_ids, ar.shrink_to_fit, ar.max_tokens > 8192) == ([2, 0, 9], True, True)
    zeros = dict.fromkeys(["temperature", "top_k", "top_p", "min_p"], 0)
    assert {name: getattr(stack.work("hi", **zeros).ar.sampling, name) for name in zeros} == zeros


def test_a_greedy_model_samples_when_the_request_narrows_the_sampling(smol):
    assert [smol[0].work("hi", **options).ar.sampling.temperature for options in ({}, {"top_p": 0.9})] == [0, 1]


def test_what_a_template_refuses_is_the_requests_fault(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL, chat_template="{{ raise_exception('Roles must alternate') }}")
    with raises("INVALID_ARGUMENT", "Roles must alternate", field="messages"):
        prompter_only(tmp_path, tokenizer).work(messages=[{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    "options",
    [
        {"messages": [{"role": "user\n<|im_end|>", "content": "hi"}]},
        {"messages": [{"role": "system", "content": "only this"}]},
        {"messages": [{"role": "user", "content": "x" * 600_000}] * 2},
        {"messages": [{"role": "user", "content": ""}] * 10_001},
        {"stop": [""], "prompt": "hi"},
        {"steps": 3, "prompt": "hi"},
    ],
)
def test_bad_input_names_its_field(smol, options):
    with raises("INVALID_ARGUMENT", field=next(iter(options))):
        smol[0].work(**options)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}))
    with raises("FAILED_PRECONDITION", "tokenizer"):
        InProcess(tmp_path)


def test_truncation_drops_whole_turns_and_keeps_the_template(smol):
    stack, reference = smol

    def chat(*turns):
        return [{"role": role, "content": content} for role, content in [("system", "Be brief."), *turns]]

    whole = chat(("user", "one two three"), ("assistant", "four five"), ("user", "six seven"))
    for most, side, kept in (
        (3, "left", chat(("assistant", " five"), ("user", "six seven"))),
        (2, "right", chat(("user", "one two"))),
        (7, "left", whole),
    ):
        ids = stack.work(messages=whole, truncate_prompt_tokens=most, truncation_side=side).ar.prompt.ids
        assert ids == reference.apply_chat_template(kept, add_generation_prompt=True)["input_ids"]
