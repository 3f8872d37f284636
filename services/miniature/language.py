"""What the miniature reads and writes: prompts, thoughts, captions, and its tokenizer."""

import random
import re
import string
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from miniature.scenes import OBJECTS, PLACES, SEEN, SHAPES, Subject

LOOKS = {
    "cat": "a golden cat with long whiskers", "dog": "a friendly dog with brown ears",
    "fox": "an orange fox with pointed ears", "panda": "a black and white panda",
    "frog": "a green frog with a big smile", "pig": "a pink pig with a round snout",
    "lion": "a proud lion with a brown mane", "penguin": "a black and white penguin",
    "owl": "a brown owl with round eyes", "whale": "a blue whale spouting water",
    "octopus": "a pink octopus with curly arms", "turtle": "a green turtle with a round shell",
    "apple": "a red apple with a green leaf", "lemon": "a yellow lemon with a green leaf",
    "strawberry": "a ripe red strawberry", "mushroom": "a red mushroom with white spots",
    "cactus": "a green cactus with two arms", "sunflower": "a yellow sunflower on a green stem",
    "rocket": "a silver rocket with red fins", "car": "a small red car",
    "house": "a little house with a brown roof", "robot": "a grey robot with round eyes",
    "ghost": "a playful white ghost", "balloon": "a red balloon on a string",
}  # fmt: skip
SETTINGS = {
    "meadow": "in a green meadow under a blue sky",
    "desert": "in the desert under a hazy sky",
    "sea": "by the blue sea under a clear sky",
    "night": "at night under a dark sky",
    "snow": "in the snow under a grey sky",
    "sunset": "at sunset under a glowing sky",
}
PREPOSITIONS = {
    "meadow": ["in a", "in the", "on a"],
    "desert": ["in the", "in a"],
    "sea": ["by the", "in the", "at", "on the"],
    "night": ["at", "in the", "by"],
    "snow": ["in the", "on the", "in"],
    "sunset": ["at", "in the", "in a"],
}
NATURAL_SHAPES = {
    "car": "wide",
    "turtle": "wide",
    "whale": "wide",
    "penguin": "tall",
    "cactus": "tall",
    "balloon": "tall",
}
OPENINGS = ["draw", "draw me", "please draw", "paint", "show me", "a picture of", "an image of", "a photo of"]
EDITS = [
    "make it {place}", "make it {place}", "make it {setting}", "put it {setting}", "move it to the {place}",
    "make the background {place}", "make the background a {place}", "change the background to {place}",
    "change the setting to the {place}", "the same {setting}", "{setting}", "put the {thing} {setting}",
    "{a_thing} {setting}",
]  # fmt: skip
QUESTIONS = [
    "what is this", "what is this", "what is this", "what's this", "what is it", "what is that", "what do you see",
    "what is in this picture", "what is in the image", "describe this", "describe this picture", "describe the image",
]  # fmt: skip
# Words that users add and the miniature cannot draw. It learns to pass over them.
DISTRACTORS = [
    "cute", "little", "big", "happy", "red", "blue", "green", "tiny", "sitting", "flying",
    "with", "hat", "and", "very", "nice", "cartoon", "style", "forest", "beach",
]  # fmt: skip
TAGS = [
    "<|endoftext|>",
    "<|startoftext|>",
    "<pad>",
    "<cfg>",
    "<boi>",
    "<eoi>",
    "<img>",
    "<timestep>",
    "<joint_img_sep>",
]
TAGS += ["<think>", "</think>", "<recaption>", "</recaption>", "<answer>", "</answer>", "<img_size_64>"]
TAGS += [f"<img_ratio_{i}>" for i in range(len(SHAPES))]


@dataclass(frozen=True)
class Example:
    prompt: str
    thought: str
    caption: str
    shape: str  # the one that the model should pick


def article(word: str) -> str:
    return "an" if word[0] in "aeiou" else "a"


def caption(subject: Subject) -> str:
    return f"{LOOKS[subject.thing]} {SETTINGS[subject.place]}"


def _noise_word(rng: random.Random) -> str:
    if rng.random() < 0.6:
        return rng.choice(DISTRACTORS)
    return "".join(
        rng.choices(rng.choice([string.ascii_lowercase] * 4 + [string.digits + "é猫狐雪🙂,"]), k=rng.randint(1, 5))
    )


def example(subject: Subject, rng: random.Random) -> Example:
    """A way to ask for the subject, and the right answer. What the prompt leaves open, the answer chooses."""
    thing, place = subject
    names_thing = rng.random() < 0.96
    names_place = subject not in SEEN or rng.random() < 0.7
    shape = rng.choice(list(SHAPES)) if rng.random() < 0.3 else None
    words = [thing if names_thing else _noise_word(rng)]
    if shape and rng.random() < 0.6:
        words = rng.choice([[shape, *words], [shape, "picture", "of", article(words[0]), *words]])
    if rng.random() < 0.8:
        words.insert(0, rng.choice([article(words[0])] * 4 + ["a", "the"]))
    if names_place:
        setting = [*rng.choice(PREPOSITIONS[place]).split(), place] if rng.random() < 0.9 else [place]
        words = words + setting if rng.random() < 0.9 else setting + words
    if shape and shape not in words:
        words[-1] += rng.choice([",", ""])
        words.append(shape)
    if rng.random() < 0.2:
        words = rng.choice(OPENINGS).split() + words
    while rng.random() < 0.25:
        words.insert(rng.randint(0, len(words)), _noise_word(rng))
    prompt = " ".join(words) + rng.choice([""] * 8 + [".", "!"])
    if names_thing and names_place and not shape and rng.random() < 0.08:
        prompt = caption(subject)
    thought = f"the subject is the {thing}" if names_thing else f"no known subject, so the {thing}"
    thought += f". the setting is the {place}" if names_place else f". no setting, so the {place}"
    return Example(prompt, thought, caption(subject), shape or NATURAL_SHAPES.get(thing, "square"))


def edit(source: Subject, place: str, shape: str, rng: random.Random) -> Example:
    """A way to ask for the picture's object in this place. When it is there already, the prompt may name none."""
    thing, setting = source.thing, f"{rng.choice(PREPOSITIONS[place])} {place}"
    prompt = rng.choice(EDITS).format(thing=thing, a_thing=f"{article(thing)} {thing}", place=place, setting=setting)
    if place == source.place and rng.random() < 0.4:
        prompt = rng.choice([rng.choice(QUESTIONS), f"make it {_noise_word(rng)}"])
    prompt = rng.choice([""] * 8 + ["please ", f"{_noise_word(rng)} "]) + prompt + rng.choice([""] * 8 + [".", "!"])
    return Example(
        prompt, f"the subject is the {thing}. the setting is the {place}", caption(Subject(thing, place)), shape
    )


def question(subject: Subject, shape: str, rng: random.Random) -> Example:
    return Example(rng.choice(QUESTIONS) + rng.choice(["?", "?", ""]), "", caption(subject), shape)


def known_words(about_images: bool = True) -> dict[str, list[str]]:
    """For `generation_config.json`: the gateway's hint lists these."""
    phrases = [*OPENINGS, *(word for words in PREPOSITIONS.values() for word in words), "a an the"]
    phrases += [re.sub(r"{\w+}|'", " ", phrase) for phrase in EDITS + QUESTIONS if about_images]
    return {
        "objects": list(OBJECTS),
        "settings": list(PLACES),
        "shapes": list(SHAPES),
        "filler": sorted({word for phrase in phrases for word in phrase.split()}),
    }


def build_tokenizer() -> Tokenizer:
    """Byte-level BPE that ignores letter case, with one token for each word of a prompt to draw from."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Replace(Regex(r"[^\S\n]+"), " ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    known = [word for words in known_words(about_images=False).values() for word in words]
    corpus = [
        *known,
        *(f" {word}" for word in known + DISTRACTORS),
        *LOOKS.values(),
        *(f" {text}" for text in SETTINGS.values()),
    ]
    corpus += ["User: ", "Assistant: ", "\n\n", "the subject is. no known setting, so no"]
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    )
    tokenizer.add_special_tokens(TAGS)
    return tokenizer
