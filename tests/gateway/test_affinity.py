import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.v1.stage_pb2 import Prompt, PromptFeature
from baton_gateway.routing import affinity
from baton_gateway.routing.affinity import Prefix, Prefixes

prompts = st.lists(st.lists(st.integers(0, 1), max_size=6), min_size=1, max_size=12)


def prefix(blocks, adapters=None, **fields):
    return Prefix.of(Prompt(ids=[token for token in blocks for _ in range(16)] + [9], **fields), adapters or {})


@given(prompts, st.integers(6, 80))
def test_it_never_claims_more_than_was_sent_and_keeps_the_latest(sent, size):
    with pytest.MonkeyPatch.context() as patch:  # a fixture would be shared by all of hypothesis' examples
        patch.setattr(affinity, "_CACHE_BLOCKS", size)
        held = Prefixes()
    for number, blocks in enumerate(sent):
        shared = max((n for n in range(len(blocks) + 1) for old in sent[:number] if old[:n] == blocks[:n]), default=0)
        least = 1 + 16 * (len(blocks) - shared)
        assert held.missing(prefix(blocks)) == least if size >= 72 else held.missing(prefix(blocks)) >= least
        held.add(prefix(blocks))
        assert held.missing(prefix(blocks)) == 1


def test_salts_adapters_and_images_part_prefixes():
    (held := Prefixes()).add(prefix([0, 0, 0]))
    assert held.missing(prefix([0, 0, 0], cache_salt="other")) == held.missing(prefix([0, 0, 0], {"a": 1})) == 49
    assert held.missing(prefix([0, 0, 0], features=[PromptFeature(identity=b"x", start=20)])) == 33
