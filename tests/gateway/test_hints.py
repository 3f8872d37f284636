"""Hints for a prompt that is about a picture."""

import pytest

from baton_gateway.planning.hints import KnownWords

WORDS = KnownWords(objects=["cat"], settings=["snow"], shapes=[], filler=["a", "in", "is", "it", "put", "this", "what"])


@pytest.mark.parametrize("prompt", ["Put it in snow", "turn THIS purple", "what is this?"])
def test_a_prompt_about_a_picture_needs_one(prompt):
    assert "none came with it" in WORDS.hint(prompt)


def test_a_question_is_for_a_model_that_answers():
    assert "the task describe" in WORDS.hint("What is it?", needs_object=False, draws=True)
    assert WORDS.hint("What is it?", needs_object=False) is None


def test_an_edit_and_a_prompt_with_an_object_get_no_hint():
    assert WORDS.hint("put it in snow", needs_object=False, draws=True) is None
    assert WORDS.hint("what a cat this is", draws=True) is None
