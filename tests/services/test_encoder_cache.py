"""An encoder's entries in the prompt cache must stay as version 1 of the disk cache stored them."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from baton_services.kv.encoder_cache import Entry
from baton_services.kv.ram_cache import RamCache
from baton_services.models.interfaces import TensorSpec
from baton_services.stages.encoder.cache import CachedOutputs, CacheLayout, key_of


def test_the_keys_are_those_of_version_1():
    with_clip = key_of([5, 6, 7], {"clip_ids": torch.tensor([8, 9])}, 1, "雪", b"\xab")
    assert (with_clip.hex()[:16], key_of([5, 6, 7], {}, 1, "", b"").hex()[:16]) == (
        "f5f176ec4720b6e3",
        "247e9bc11a1bd59d",
    )


def test_a_pooled_vector_is_stored_as_one_more_padded_token():
    writes = {"hidden_states": TensorSpec((None, 8)), "pooled": TensorSpec((3,))}
    model = SimpleNamespace(writes=writes, context_length=64, device=torch.device("cpu"), dtype=torch.float32)
    layout, hidden, pooled = CacheLayout.of(model), torch.randn(20, 8), torch.randn(3)
    cache = RamCache(layout, 1 << 20)
    Entry(b"key", (21, 8), layout, cache).put(torch.cat([hidden, F.pad(pooled, (0, 5))[None]]))
    found = CachedOutputs(b"key", 20, model, cache).get()
    assert torch.equal(found["hidden_states"], hidden)
    assert torch.equal(found["pooled"], pooled)
