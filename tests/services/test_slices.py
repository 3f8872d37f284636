"""Each rank's part of a checkpoint, loaded one rank after the other in this process."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from baton.config.checkpoint import Checkpoint
from baton_services.models import hunyuan_image3, load_model
from baton_services.parallel.ranks import Ranks
from baton_services.weights.build import BuildConfig
from baton_services.weights.identity import digest, merge_digests, partial_digest
from baton_services.weights.slices import Shard
from tests.support.cases import CHECKPOINT, checkpoint_copy, raises

TINY = Checkpoint(str(CHECKPOINT))


def build(rank, size, kind="dit", **keys):
    return BuildConfig(kind, False, torch.device("cpu"), torch.float32, ranks=Ranks(rank, size), **keys)


def held_bytes(model):
    parts = [[w.qdata, w.scale] if hasattr(w, "qdata") else [w] for w in model.parameters()]
    return sum(part.nbytes for own in parts for part in own)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_rank_holds_its_share_and_what_all_need(size):
    whole = load_model(TINY, build(0, 1)).model.state_dict()
    blocks = {name: weight.nbytes for name, weight in whole.items() if name.startswith("model.layers.")}
    copied = sum(n for name, n in blocks.items() if "norm" in name or "gate.wg" in name)
    kv_rows = 3 * 2 * 2 * 16 * 64 * 4  # two KV heads, so from four ranks on each has a copy of one
    share = (sum(blocks.values()) - copied - kv_rows) // size + kv_rows // 2 + copied
    outside = sum(weight.nbytes for weight in whole.values()) - sum(blocks.values())
    for rank in (0, size - 1):
        held = held_bytes(load_model(TINY, build(rank, size)).model)
        assert held == share + outside * (rank == 0) == hunyuan_image3.estimate(TINY, build(rank, size)).weight_bytes


def test_a_rank_reads_no_more_than_it_holds_and_reports_its_progress():
    def read_so_far():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    load_model(TINY, build(1, 4))  # for its imports
    shares, before = [], read_so_far()
    model = load_model(TINY, build(1, 4, progress=shares.append)).model
    read = read_so_far() - before
    stored = {name: w for shard in CHECKPOINT.glob("*.safetensors") for name, w in load_file(shard).items()}
    own = sum(weight.numel() * stored[name].itemsize for name, weight in model.state_dict().items())
    tables = sum(path.stat().st_size for path in CHECKPOINT.glob("model*")) - sum(w.nbytes for w in stored.values())
    assert read < own + 3 * tables < sum(w.nbytes for name, w in stored.items() if name.startswith("model.layers."))
    assert shares == sorted(set(shares))
    assert shares[-1] == 1


@pytest.mark.parametrize(
    ("change", "degrees"),
    [
        ({}, [1, 2, 4, 8]),
        ({"num_experts": [8, 4, 8]}, [1, 2, 4]),
        ({"moe_intermediate_size": 50}, [1, 2]),
        ({"num_attention_heads": 12, "num_key_value_heads": 4, "num_experts": 12}, [1, 2, 4, 12]),
    ],
)
def test_the_degrees_divide_the_heads_the_experts_and_the_shared_one(tmp_path, change, degrees):
    (tmp_path / "config.json").write_text(json.dumps(TINY.json("config.json") | change))
    assert hunyuan_image3.degrees(Checkpoint(str(tmp_path))) == degrees


@given(
    st.sampled_from([1, 2, 4]), st.integers(0, 1), st.sampled_from([torch.bfloat16, torch.float32]), st.integers(0, 99)
)
def test_the_ranks_notes_make_the_whole_weights_digest(size, dim, dtype, seed):
    weight = torch.randn(12, 8, generator=torch.Generator().manual_seed(seed)).to(dtype)
    shards = [Shard((12, 8), 1, (Ranks(rank, size).shard_range(8),)) for rank in range(size)]
    if dim == 0:  # the last rows are on every rank
        shards = [Shard((12, 8), 0, (Ranks(rank, size).shard_range(8), range(8, 12))) for rank in range(size)]
    partials = json.loads(
        json.dumps(
            [
                {"cut": partial_digest(shard.take(weight), shard), "whole": partial_digest(weight, None)}
                for shard in shards
            ]
        )
    )
    assert merge_digests(partials) == dict.fromkeys(("cut", "whole"), digest(weight))


def test_ranks_with_different_checkpoints_are_refused():
    with raises("FAILED_PRECONDITION", "different values of norm"):
        merge_digests([{"norm": partial_digest(torch.full((4,), value), None)} for value in (1.0, 2.0)])


def test_a_slice_of_the_wrong_shape_is_refused_with_the_whole_shape(tmp_path):
    with raises("FAILED_PRECONDITION", r"has the shape \[192, 64\], and config.json calls for \[320, 64\]"):
        load_model(Checkpoint(str(checkpoint_copy(tmp_path, {"num_attention_heads": 16}))), build(1, 2))


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.29), ("fp8", 0.29), ("int4", 0.17)])
def test_few_bits_take_what_the_outline_says_and_keep_the_identity(quantize, most):
    small, full = (load_model(TINY, build(0, 1, quantize=kind)) for kind in (quantize, None))
    assert held_bytes(small.model) == hunyuan_image3.estimate(TINY, build(0, 1, quantize=quantize)).weight_bytes
    assert held_bytes(small.model.model.layers) < most * held_bytes(full.model.model.layers)
    assert small.whole_id == full.whole_id
