import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from baton.config.checkpoint import Checkpoint
from baton_gateway.planning.tokenizer import Tokenizer
from tests.support.cases import CHECKPOINT, checkpoint_copy, edit_json

TEXTS = st.lists(
    st.sampled_from(["雪地", "🦊", "👩‍👩‍👧", "<boi>", "</think>", " café", "\r\n"]) | st.text(max_size=4)
).map("".join)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint(str(CHECKPOINT)))


@pytest.fixture(scope="module")
def reference():
    return PreTrainedTokenizerFast.from_pretrained(CHECKPOINT)


def streamed(tokenizer, ids):
    stream = tokenizer.text_stream()
    runs = [run for token in ids for run in stream.add(token)] + stream.flush()
    return "".join(run.text for run in runs)


@given(TEXTS)
def test_it_agrees_with_transformers(tokenizer, reference, text):
    assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert tokenizer.encode(text, trusted=True) == reference.encode(text, add_special_tokens=False)


@given(TEXTS)
def test_text_streams_in_whole_characters(tokenizer, text):
    assert streamed(tokenizer, tokenizer.encode(text)) == text


@given(st.lists(st.integers(0, 519)))
def test_any_tokens_stream_as_they_decode(tokenizer, reference, ids):
    assert streamed(tokenizer, ids) == reference.backend_tokenizer.decode(ids)


def test_an_added_token_stays_text_even_when_it_is_not_marked_special(tmp_path):
    path = checkpoint_copy(tmp_path) / "tokenizer.json"
    edit_json(path, {"added_tokens": [t | {"special": False} for t in json.loads(path.read_text())["added_tokens"]]})
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert tokenizer.special_ids.isdisjoint(tokenizer.encode("<think> <img_ratio_3>"))
