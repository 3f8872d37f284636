"""Training sequences in the `instruct` template, and one pass over a batch of them.

A row is one prefix followed by several noisy images. Each sees the prefix and itself, so they share its cost.
"""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from miniature import language, scenes

IMAGES_PER_ROW = 4
NO_TARGET = -100
_RATIOS = {name: f"<img_ratio_{i}>" for i, name in enumerate(scenes.SHAPES)}


@dataclass(frozen=True)
class Shown:
    """An input image."""

    shape: str
    embeddings: Tensor  # [tokens, width]
    positions: Tensor  # [tokens, 2], as if it began the row


@dataclass
class Row:
    ids: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)  # what the model should have written in each place
    shown: Shown | None = None
    shown_at: slice = field(default_factory=lambda: slice(0, 0))

    def add(self, ids: list[int], learn: bool = False) -> None:
        self.ids += ids
        self.targets += ids if learn else [NO_TARGET] * len(ids)


def build_row(
    tokenizer: Tokenizer,
    example: language.Example,
    shape: str,
    mode: str,
    rng: random.Random,
    blank: bool = False,
    shown: Shown | None = None,
) -> Row:
    """A blank row is the unconditional one."""

    def encode(*pieces: str) -> list[int]:
        return [token for piece in pieces for token in tokenizer.encode(piece).ids]

    def content(text: str) -> list[int]:
        return encode("<cfg>") * len(encode(text)) if blank else encode(text)

    row = Row(shown=shown)
    row.add(encode("<|startoftext|>"))
    if rng.random() < 0.04:
        row.add(encode(" ".join(rng.choices(language.DISTRACTORS + language.OPENINGS, k=rng.randint(1, 6))), "\n\n"))
    row.add(encode("User: "))
    if shown:
        row.add(encode("<boi>", "<img_size_64>", _RATIOS[shown.shape]))
        row.shown_at = slice(len(row.ids), len(row.ids) + len(shown.embeddings))
        row.add(encode("<img>") * len(shown.embeddings) + encode("<eoi>"))
    row.add(content(example.prompt) + encode("\n\n", "Assistant: "))
    if mode == "answer":
        row.add(encode(example.caption, "<|endoftext|>"), learn=True)
        return row
    parts = {"direct": [], "recaption": ["recaption"], "think": ["think", "recaption"]}[mode]
    for part in parts:
        row.add(encode(f"<{part}>"))
        row.add(
            content(example.thought if part == "think" else example.caption) + encode(f"</{part}>"), learn=not blank
        )
    row.add(encode("<answer>", "<boi>", "<img_size_64>", _RATIOS[shape]))
    if not blank:  # the row goes on with the batch's shape, as when a user fixes the size
        row.targets[-1] = encode(_RATIOS[example.shape])[0]
    return row


def _embed(model: HunyuanImage3, row: Row) -> tuple[Tensor, Tensor]:
    """A prefix's embeddings and positions."""
    embeddings = model.model.wte(torch.tensor(row.ids))
    positions = rope.text_positions(torch.arange(len(row.ids))).clone()
    if row.shown:
        embeddings[row.shown_at] = row.shown.embeddings
        positions[row.shown_at] = row.shown.positions + row.shown_at.start
    return embeddings, positions


def run_rows(model: HunyuanImage3, rows: list[Row], images: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The last hidden states of the prefixes, and of `images` [images, tokens, width], which follow the first rows."""
    lengths, drawing = torch.tensor([len(row.ids) for row in rows]), len(images) // IMAGES_PER_ROW
    longest, per_image = int(lengths.max()), images.shape[1]
    # Only attention sees padding. There a row is `longest` text slots and then its images' slots.
    slot = torch.arange(longest + IMAGES_PER_ROW * per_image)
    is_text = slot < lengths[:, None]
    is_image = (slot >= longest) & (torch.arange(len(rows)) < drawing)[:, None]
    places = torch.cat([is_text.flatten().nonzero(), is_image.flatten().nonzero()]).squeeze(1)
    image, within = (slot - longest) // per_image, (slot - longest) % per_image
    causal = slot[:, None] >= slot
    same_image = (image[:, None] == image) & (slot >= longest) & (causal | (within > 0)[:, None])
    mask = ((causal & is_text[:, None]) | same_image)[:, None]
    for own, row in zip(mask, rows, strict=True):
        joint = slice(row.shown_at.start + 1, row.shown_at.stop)
        own[:, joint, joint] = True

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        padded = (x.new_zeros(is_text.numel(), *x.shape[1:]).index_copy_(0, places, x) for x in qkv)
        queries, keys, values = (x.unflatten(0, is_text.shape).transpose(1, 2) for x in padded)
        seen = F.scaled_dot_product_attention(queries, keys, values, mask)
        return seen.transpose(1, 2).flatten(0, 1).index_select(0, places)

    text, positions = (torch.cat(parts) for parts in zip(*(_embed(model, row) for row in rows), strict=True))
    following = [rope.image_positions(len(row.ids), 1, grid).repeat(IMAGES_PER_ROW, 1) for row in rows[:drawing]]
    cos_sin = model.rotation(torch.cat([positions, *following]))
    hidden = model.model(torch.cat([text, images.flatten(0, 1)]), cos_sin, attend)
    return hidden[: len(text)], hidden[len(text) :].view_as(images)
