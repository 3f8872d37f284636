"""The miniature's world: one emoji in one place.

The emoji are drawn with Noto Color Emoji (Google, SIL Open Font License 1.1).
"""

import os
import random
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

FONT = os.environ.get("EMOJI_FONT", "NotoColorEmoji.ttf")  # Pillow looks for a bare name in the system's font folders

OBJECTS = {
    "cat": "🐱", "dog": "🐶", "fox": "🦊", "panda": "🐼", "frog": "🐸", "pig": "🐷",
    "lion": "🦁", "penguin": "🐧", "owl": "🦉", "whale": "🐳", "octopus": "🐙", "turtle": "🐢",
    "apple": "🍎", "lemon": "🍋", "strawberry": "🍓", "mushroom": "🍄", "cactus": "🌵", "sunflower": "🌻",
    "rocket": "🚀", "car": "🚗", "house": "🏠", "robot": "🤖", "ghost": "👻", "balloon": "🎈",
}  # fmt: skip

# The colours of the sky's top, of the sky at the horizon, and of the ground.
PLACES = {
    "meadow": ((105, 175, 245), (200, 230, 255), (85, 170, 75)),
    "desert": ((250, 200, 130), (255, 238, 200), (215, 170, 95)),
    "sea": ((140, 205, 245), (220, 242, 252), (20, 85, 175)),
    "night": ((8, 10, 38), (35, 42, 95), (18, 42, 36)),
    "snow": ((160, 172, 198), (212, 218, 232), (246, 248, 253)),
    "sunset": ((238, 85, 80), (255, 175, 100), (85, 42, 95)),
}

SHAPES = {"wide": (96, 64), "square": (64, 64), "tall": (64, 96)}  # width, height; in the order of the ratio tokens

Placement = tuple[int, int, int]  # the object's side, and its offset from the centre in x and y
ANYWHERE = list(product(range(44, 53), range(-4, 5), range(-4, 5)))
EVEN = list(product([44, 48, 52], range(-4, 5, 2), range(-4, 5, 2)))
# Each placement gives quite different latents. With more than these nine, an hour's training leaves shapes distorted.
DRAWN = [(44 + 4 * i, 4 * j - 4, 4 * ((i + j) % 3) - 4) for i, j in product(range(3), repeat=2)]


class Subject(NamedTuple):
    thing: str
    place: str


SUBJECTS = [Subject(thing, place) for thing in OBJECTS for place in PLACES]
HELD_OUT = [Subject(thing, list(PLACES)[i % len(PLACES)]) for i, thing in enumerate(OBJECTS)]  # never drawn in training
SEEN = [subject for subject in SUBJECTS if subject not in HELD_OUT]


def emoji_font() -> ImageFont.FreeTypeFont:
    try:
        return ImageFont.truetype(FONT, 109)  # the only size that this bitmap font has
    except OSError as error:
        raise OSError(f"cannot open {FONT}: install Noto Color Emoji, or set EMOJI_FONT to its file") from error


@cache
def _sprite(thing: str, side: int) -> Image.Image:
    glyph = Image.new("RGBA", (136, 136))
    ImageDraw.Draw(glyph).text((0, 4), OBJECTS[thing], font=emoji_font(), embedded_color=True)
    return glyph.resize((side, side), Image.Resampling.LANCZOS)


def render(subject: Subject, shape: str, rng: random.Random, placements: list[Placement] = DRAWN) -> Image.Image:
    """One scene. No caption states the size, offset or horizon: they are what the seed decides."""
    width, height = SHAPES[shape]
    top, low, ground = PLACES[subject.place]
    horizon = height // 2 + rng.randint(2, 18)
    column = np.concatenate([np.linspace(top, low, horizon), np.tile(ground, (height - horizon, 1))])
    scene = Image.fromarray(column.round().astype(np.uint8)[:, None].repeat(width, axis=1))
    side, dx, dy = rng.choice(placements)
    sprite = _sprite(subject.thing, side)
    scene.paste(sprite, ((width - side) // 2 + dx, (height - side) // 2 + dy), sprite)
    return scene


def numbered(subject: Subject, shape: str, number: int, nudged: bool = False) -> Image.Image:
    """An object's scenes of one number differ only in their place. A nudged one has the object a little off."""
    side, dx, dy = DRAWN[number % len(DRAWN)]
    if nudged:
        nudge = random.Random(f"{subject} {shape} {number}")
        reach = nudge.choice([0, 2, 2])
        side, dx, dy = (value + nudge.randint(-reach, reach) for value in (side, dx, dy))
    return render(subject, shape, random.Random(f"{subject.thing} {number}"), [(side, dx, dy)])


def to_pixels(pictures: list[Image.Image]) -> torch.Tensor:
    """[pictures, 3, height, width] in [-1, 1]."""
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).movedim(-1, 1) / 127.5 - 1


def random_shape(rng: random.Random) -> str:
    return rng.choice(["square", "square", "wide", "tall"])
