"""The DiT stage's parts: the hand-off, the model's step, and pictures."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from baton.v1.gateway_pb2 import ImageChunk
from baton_services.models.hunyuan_image3 import step_attention
from baton_services.stages.dit.pictures import image_chunks
from baton_services.stages.dit.tiles import decode_in_tiles
from baton_services.transfer.handoff import Handoff
from tests.support.cases import CHECKPOINT, assert_close, checkpoint_copy, raises
from tests.support.in_process import InProcess, prefix_state, rows_on


@torch.inference_mode()
def test_blocks_give_the_same_in_parts_and_with_either_attention(tiny, monkeypatch):
    conditions = rows_on(tiny.dit, [prefix_state(tiny.dit, list(range(length))) for length in (4, 30, 9)], (3, 5))
    hidden = tiny.dit.embed(torch.randn(3, *tiny.dit.geometry.latent_shape(80, 48)), conditions)
    first, whole = tiny.dit.blocks(hidden, conditions, 0, 1), tiny.dit.blocks(hidden, conditions)
    assert not torch.equal(first, hidden)
    assert torch.equal(tiny.dit.blocks(first, conditions, 1), whole)
    monkeypatch.setattr(step_attention, "_PADDED_BYTES", 0)
    assert_close(tiny.dit.blocks(hidden, conditions), whole)


@pytest.mark.parametrize("options", [{"mode": "direct", "size": "64x64"}, {"mode": "think", "size": "auto"}], ids=str)
@pytest.mark.parametrize("negative", ["fog", "a dog in the rain " * 9])
def test_a_negative_prompts_row_is_the_one_that_would_draw_it(tmp_path, options, negative):
    stack = InProcess(checkpoint_copy(tmp_path, generation_config={"drop_think": True}))
    options = options | {"prompt": "a cat", "max_tokens": 20, "seed": 0}
    plain, written = stack.write(stack.work(**options)), stack.write(stack.work(**options, negative_prompt=negative))
    direct = stack.work(negative, mode="direct", size="64x64").ar.prompt.ids
    assert written.rows == [plain.rows[0], [*direct[:-1], plain.rows[0][-1]]]
    assert_close(written.state, prefix_state(stack.ar, *written.rows))


def test_a_negative_prompt_gives_the_same_image_with_no_ar_stage(tiny):
    options = {"mode": "direct", "size": "64x64", "steps": 2, "seed": 0, "negative_prompt": "a dog in the rain"}
    alone = InProcess(CHECKPOINT, "hunyuan_image3_dit")
    assert_close(*(stack.denoise(stack.dit_job(stack.work("a cat", **options))) for stack in (tiny, alone)))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(4, 16))
def test_tiles_cover_the_image_and_keep_to_their_area(h, w, side):
    latents, areas = torch.randn(3, h, w), []

    def enlarge(tiles):
        areas.append(tiles[0, 0].numel())
        return F.interpolate(tiles, scale_factor=4)

    pixels = decode_in_tiles(enlarge, latents, side)
    assert max(areas) <= side**2
    assert (len(areas) == 1) == (h * w <= side**2)
    assert_close(pixels, enlarge(latents[None])[0])


def test_tiles_hide_the_edges_where_convolutions_see_padding():
    def blur(tiles):
        return F.avg_pool2d(F.interpolate(tiles, scale_factor=16), 9, 1, 4)

    latents = torch.ones(3, 40, 30)
    assert (decode_in_tiles(blur, latents, 16) - blur(latents[None])[0]).abs().max() < 0.5 / 255


def test_an_image_that_is_not_finite_is_an_error(tiny, monkeypatch):
    monkeypatch.setattr(tiny.dit, "decode", lambda latents: torch.full((1, 3, 4, 4), torch.nan))
    with raises("INTERNAL", "not finite"):
        tiny.draw(tiny.dit_job(tiny.work("a cat", size="64x64", steps=1)))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6)), min_size=1, max_size=8))
def test_a_piece_of_state_replaces_all_from_its_start(tiny, pieces):
    handoff, expected = Handoff(tiny.dit), []
    for number, (back, count) in enumerate(pieces):
        start = max(0, len(expected) - back)
        handoff.add("kv", 0, start, torch.full((3, 2, 2, count, 16), float(number), dtype=torch.bfloat16))
        expected[start:] = [number] * count
    assert handoff.take()[0]["kv"][0, 0, 0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("row", "start", "piece"),
    [
        (0, 0, torch.zeros(3)),
        (0, 0, torch.zeros(4, 2, 2, 5, 16)),
        (2, 0, torch.zeros(3, 2, 2, 5, 16)),
        (0, 0, torch.zeros(3, 2, 2, 5, 16, dtype=torch.int32)),
        (0, 1, torch.zeros(3, 2, 2, 5, 16)),
    ],
)
def test_state_that_does_not_fit_is_refused(tiny, row, start, piece):
    with raises("INVALID_ARGUMENT", field="tensors"):
        Handoff(tiny.dit).add("kv", row, start, piece)


@pytest.mark.parametrize(("size", "count"), [(10, 1), (2 << 20, 2), ((5 << 20) + 1, 6)])
def test_a_large_picture_goes_in_chunks(size, count):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    chunks = list(image_chunks(ImageChunk(data=data)))
    assert b"".join(chunk.data for chunk in chunks) == data
    assert [chunk.last for chunk in chunks] == [False] * (count - 1) + [True]


def test_a_row_keeps_its_place_when_the_one_before_it_has_no_tensors(tiny):
    handoff = Handoff(tiny.dit)
    handoff.add("token_ids", 1, 0, torch.tensor([5]))
    assert [list(row) for row in handoff.take()] == [[], ["token_ids"]]
