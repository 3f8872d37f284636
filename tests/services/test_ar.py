import pytest
import torch

from baton_services.transfer.wire import NamedTensor
from tests.support import cases
from tests.support.cases import CASES, CHECKPOINT, assert_close, raises
from tests.support.in_process import InProcess, prefix_state


def preferring(stack, ids):
    """Makes the model want these tokens far more than any other."""
    bonus = torch.zeros(stack.ar.vocab_size).index_fill(0, torch.tensor(ids), 1000)
    stack.ar.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bonus)
    return stack


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_caption_takes_no_special_token_and_no_row_beyond_the_tokenizer(temperature):
    stack = InProcess(CHECKPOINT)
    closing = stack.prompter.tokenizer.special("</recaption>")
    preferring(stack, [i for i in range(520, 640) if i != closing])
    ids = stack.write(
        stack.work("a cat", mode="recaption", size="64x64", max_tokens=9, temperature=temperature, seed=1)
    ).token_ids
    assert max(ids[:-1]) < 520
    assert ids[-1] == closing


@pytest.mark.parametrize(
    ("tag", "allowed"), [("<think>", True), ("</answer>", True), ("<boi>", False), ("<recaption>", False)]
)
def test_an_answer_may_take_only_the_think_and_answer_tags(tag, allowed):
    stack = InProcess(CHECKPOINT, "hunyuan_image3_ar")
    token = stack.prompter.tokenizer.special(tag)
    assert (token in preferring(stack, [token]).write(stack.work("hi", max_tokens=3, seed=0)).token_ids) == allowed


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(2, [58, 262, 551, 545, 546]), (7, [58, 262, 56, 84, 181, 551, 545, 341, 63, 546])],
)
def test_when_max_tokens_runs_out_the_tags_are_forced(tiny, budget, expected):
    written = tiny.write(tiny.work(**cases.options_for("think-auto"), max_tokens=budget))
    assert written.token_ids[:-1] == [*expected, 552, 527, 561]
    assert written.job.truncated
    assert_close(written.state, prefix_state(tiny.ar, *written.rows))


def test_drop_think_hands_over_the_prefix_without_the_thought(tmp_path):
    stack = InProcess(cases.checkpoint_copy(tmp_path, generation_config={"drop_think": True}))
    written = stack.write(stack.work(**cases.options_for("think-auto")))
    expected = CASES["think-auto"]["expected"]
    assert written.token_ids == expected["appended_ids"]
    rows = [row[: row.index(550)] + row[row.index(551) + 1 :] for row in expected["prefix_ids"]]
    assert_close(written.state, prefix_state(stack.ar, *rows))


def test_state_leaves_while_the_caption_is_written(tiny):
    written = tiny.write(tiny.work("a cat", mode="recaption", max_tokens=100, temperature=100, seed=0))
    sent = [event for event in written.job.outbox if isinstance(event, NamedTensor)]
    states = [event.tensor.shape[3] for event in sent if event.name == "kv"]
    assert len(written.token_ids) > 100
    assert max(states[2:]) <= 21
    assert_close(written.state, prefix_state(tiny.ar, *written.rows))


def test_logits_that_are_not_finite_give_an_error():
    stack = InProcess(CHECKPOINT)
    stack.ar.lm_head.weight[5] = torch.nan
    with raises("INTERNAL", "not finite"):
        stack.write(stack.work("a cat", mode="recaption"))


def test_a_stop_token_ends_a_caption_with_its_closing_tag(tiny):
    options = {"prompt": "a cat", "mode": "recaption", "size": "64x64", "temperature": 1, "seed": 0, "max_tokens": 9}
    ids = tiny.write(tiny.work(**options)).token_ids
    stopped = tiny.write(tiny.work(**options, stop_token_ids=[ids[4]]))
    assert stopped.token_ids == [*ids[:4], tiny.prompter.tokenizer.special("</recaption>")]
    assert not stopped.job.truncated
