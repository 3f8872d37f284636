"""Scores the bundled miniature through a served stack and draws the README's sheet: `python -m miniature.score SHEET`.

The scorer knows nothing of the model. It finds a picture's nearest neighbour among rendered scenes of all subjects.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from baton import Client, Result
from baton.config.options import Mode
from baton.config.settings import ModelSettings, Stack
from baton.launch.launcher import launch
from miniature import language, scenes
from miniature.scenes import Subject

REFERENCES_PER_SUBJECT = 150
MODES: tuple[Mode, ...] = ("direct", "recaption", "think")


def _features(pictures: list[Image.Image]) -> Tensor:
    return scenes.to_pixels([picture.reduce(2) for picture in pictures]).flatten(1)


@cache
def _references(shape: str) -> tuple[Tensor, Tensor]:
    """Their features, and half the square of each one's length."""
    rng = random.Random(f"references {shape}")
    groups = (
        [scenes.render(subject, shape, rng, scenes.ANYWHERE) for _ in range(REFERENCES_PER_SUBJECT)]
        for subject in scenes.SUBJECTS
    )
    features = torch.cat([_features(group) for group in groups])
    return features, features.square().sum(1) / 2


def recognise(picture: Image.Image) -> Subject:
    shape = next(name for name, size in scenes.SHAPES.items() if size == picture.size)
    features, halves = _references(shape)
    distances = halves - features @ _features([picture])[0]  # ranks as the true distance does
    return scenes.SUBJECTS[int(distances.argmin()) // REFERENCES_PER_SUBJECT]


def prompt_for(subject: Subject) -> str:
    return (
        f"{language.article(subject.thing)} {subject.thing} {language.PREPOSITIONS[subject.place][0]} {subject.place}"
    )


def _generate_all(client: Client, subjects: list[Subject], first_seed: int, **options: Any) -> list[Result]:
    def generate(seed: int, subject: Subject) -> Result:
        return client.generate(prompt_for(subject), seed=seed, **options)

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(generate, count(first_seed), subjects))


def report(client: Client) -> None:
    """Every subject in every mode, each with its own seed, at the default settings."""
    for number, mode in enumerate(MODES):
        drawn, captioned, shaped = set(), 0, 0
        results = _generate_all(client, scenes.SUBJECTS, 1000 * (number + 1), mode=mode)
        for subject, result in zip(scenes.SUBJECTS, results, strict=True):
            picture = result.images[0].to_pil()
            drawn |= {subject} if recognise(picture) == subject else set()
            captioned += result.text.endswith(language.caption(subject))
            shaped += picture.size == scenes.SHAPES[language.NATURAL_SHAPES.get(subject.thing, "square")]
        total, held_out = len(scenes.SUBJECTS), len(drawn & set(scenes.HELD_OUT))
        pictures = f"pictures {len(drawn)}/{total} (held out {held_out}/{len(scenes.HELD_OUT)})"
        captions = "" if mode == "direct" else f", captions {captioned}/{total}"
        print(f"{mode}: {pictures}, ratios {shaped}/{total}{captions}")


def edit_and_ask(client: Client, pictures: dict[Subject, Image.Image], rng: random.Random) -> tuple[int, int]:
    """How many pictures come back right in another place, and how many are described exactly."""

    def score(subject: Subject, place: str, seed: int) -> tuple[Image.Image, str]:
        edited = client.generate(f"make it {place}", images=[pictures[subject]], seed=seed)
        answer = client.generate("what is this?", images=[pictures[subject]], seed=seed, model="text")
        return edited.images[0].to_pil(), answer.text

    places = [rng.choice([place for place in scenes.PLACES if place != subject.place]) for subject in pictures]
    with ThreadPoolExecutor(16) as pool:
        edits, answers = zip(*pool.map(score, pictures, places, count()), strict=True)
    right = sum(recognise(edit) == (s.thing, place) for edit, s, place in zip(edits, pictures, places, strict=True))
    return right, sum(answer == language.caption(subject) for answer, subject in zip(answers, pictures, strict=True))


def report_on_images(client: Client) -> None:
    rng = random.Random("inputs")
    rendered = [scenes.render(subject, scenes.random_shape(rng), rng, scenes.ANYWHERE) for subject in scenes.SUBJECTS]
    drawn = [result.images[0].to_pil() for result in _generate_all(client, scenes.SUBJECTS, 5000)]
    for name, pictures in (("rendered scenes", rendered), ("its own pictures", drawn)):
        edits, answers = edit_and_ask(client, dict(zip(scenes.SUBJECTS, pictures, strict=True)), rng)
        print(f"{name}: edits {edits}/{len(pictures)}, answers {answers}/{len(pictures)}")


def draw_sheet(client: Client) -> Image.Image:
    """Seeds 0 to 47: the held-out subjects, then each object in a setting that training did show."""
    places = list(scenes.PLACES)
    subjects = scenes.HELD_OUT + [Subject(thing, places[places.index(place) - 2]) for thing, place in scenes.HELD_OUT]
    sheet = Image.new("RGB", (12 * 64, 4 * 64))
    for seed, result in enumerate(_generate_all(client, subjects, 0, size="64x64")):
        sheet.paste(result.images[0].to_pil(), (seed % 12 * 64, seed // 12 * 64))
    return sheet


def main(sheet: Path) -> None:
    models = {"miniature": ModelSettings(), "text": ModelSettings(pipeline="hunyuan_image3_ar")}
    stack = Stack(version=1, port=0, log_level="warning", models=models)
    with launch(stack) as local, Client(local.address) as client:
        draw_sheet(client).save(sheet, optimize=True)
        report(client)
        report_on_images(client)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
