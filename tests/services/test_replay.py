"""A retry is the same plan with the tokens so far filled in."""

import pytest

from tests.support.cases import CHECKPOINT, assert_close, checkpoint_copy, raises
from tests.support.in_process import InProcess

SAMPLED = {"prompt": "a cat", "temperature": 1, "repetition_penalty": 1.5, "seed": 5, "max_tokens": 7}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"mode": "think"}),
        ({}, {"mode": "direct"}),
        ({}, {"mode": "recaption", "size": "64x64", "negative_prompt": "a dog"}),
        ({}, {"mode": "think", "stop_token_ids": range(0, 512, 3), "max_tokens": 30}),
        ({"drop_think": True}, {"mode": "think", "stop_token_ids": range(0, 512, 3), "max_tokens": 30}),
    ],
)
def test_from_any_token_the_rest_and_the_state_are_the_same(tmp_path, config, options):
    stack = InProcess(checkpoint_copy(tmp_path, generation_config=config))
    work = stack.work(**SAMPLED | options | {"stop_token_ids": list(options.get("stop_token_ids", ()))})
    whole = stack.write(work)
    state = whole.state
    for sent in range(1, len(whole.token_ids) + 1):
        work.ar.replay[:] = whole.token_ids[:sent]
        again = stack.write(work)
        assert (again.token_ids, again.rows) == (whole.token_ids[sent:], whole.rows)
        assert again.job.truncated == whole.job.truncated
        assert_close(again.state, state)


def test_replayed_tokens_win_over_the_models_own_and_take_one_pass():
    stack = InProcess(CHECKPOINT, "hunyuan_image3_ar")
    work = stack.work(**SAMPLED | {"max_tokens": 30})
    work.ar.replay[:] = range(29)
    written = stack.write(work)
    assert (written.rows[0][-30:-1], len(written.token_ids), written.job.steps_run) == (list(range(29)), 1, 1)


def test_a_replay_that_leaves_the_script_is_refused(tiny):
    work = tiny.work(**SAMPLED, mode="think")
    work.ar.replay[:] = [*tiny.write(work).token_ids[:8], 1, 1]
    with raises("INVALID_ARGUMENT", field="replay"):
        tiny.write(work)
