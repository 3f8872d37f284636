"""Redrawing and inpainting on the bundled model, through a real server."""

import numpy as np
from PIL import Image, ImageDraw

from baton import Client


def test_outside_the_mask_the_pixels_of_an_odd_size_stay_exactly(miniature):
    size = 151, 139
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((12, 12, 138, 126), 255)
    with Client(miniature.address) as client:
        cat = client.generate("a cat in the snow", seed=1, steps=10).images[0].to_pil().resize(size)
        options = {"images": [cat], "seed": 2, "steps": 10}
        inpainted = client.generate("an apple in the snow", mask=mask, **options)
        redrawn = client.generate("an apple in the snow", strength=0.8, cache_backend="mag_cache", **options)
    before, after, inside = np.asarray(cat), np.asarray(inpainted.images[0].to_pil()), np.asarray(mask) > 0
    assert np.array_equal(after[~inside], before[~inside])
    green = 1
    assert before[70:90, 65:85, green].mean() > 130 > 100 > after[70:90, 65:85, green].mean()  # yellow has become red
    assert (inpainted.steps.total, inpainted.notices) == (5, [])
    assert (redrawn.steps.total, redrawn.images[0].to_pil().size) == (8, (64, 64))


def test_a_calibration_is_found_and_holds_only_for_whole_schedules(miniature):
    options = {"images": [Image.new("RGB", (64, 64), "grey")], "cache_backend": "sea_cache"}
    with Client(miniature.address) as client:
        whole, cut = (client.generate("a cat in the snow", strength=strength, **options) for strength in (1, 0.3))
    assert not whole.notices
    assert cut.notices == ["sea_cache was calibrated at a strength of 1, so it has its defaults here."]
    assert cut.steps.computed < cut.steps.total == 15
