"""Trains the transformer on both of its jobs at once: cross-entropy on the text, and flow matching on the images.

A row is one prefix followed by several noisy images. Each sees the prefix and itself, so they share its cost.
"""

import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from baton_services.models.hunyuan_image3 import rope
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.models.hunyuan_image3.moe import Router
from baton_services.models.interfaces import StepInputs
from miniature import language, scenes
from miniature.autoencoder import Autoencoder
from miniature.optimize import Losses, train

STEPS = 4000
DRAWING_ROWS = 16
IMAGES_PER_ROW = 4
TEXT_ROWS = 2  # held-out subjects: the model learns to write about them, and never sees them drawn
SCENES_PER_SUBJECT = 64  # for each shape, encoded once
NO_TARGET = -100


@dataclass
class Row:
    ids: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)  # what the model should have written in each place

    def add(self, ids: list[int], learn: bool = False) -> None:
        self.ids += ids
        self.targets += ids if learn else [NO_TARGET] * len(ids)


def _row(tokenizer: Tokenizer, subject: scenes.Subject, shape: str, mode: str, blank: bool, rng: random.Random) -> Row:
    """The `instruct` template. A blank row is the unconditional one."""
    example = language.example(subject, rng)

    def encode(*pieces: str) -> list[int]:
        return [token for piece in pieces for token in tokenizer.encode(piece).ids]

    def content(text: str) -> list[int]:
        return encode("<cfg>") * len(encode(text)) if blank else encode(text)

    row = Row()
    row.add(encode("<|startoftext|>"))
    if rng.random() < 0.04:
        row.add(encode(" ".join(rng.choices(language.DISTRACTORS + language.OPENINGS, k=rng.randint(1, 6))), "\n\n"))
    row.add(encode("User: ") + content(example.prompt) + encode("\n\n", "Assistant: "))
    if mode == "answer":
        row.add(encode(example.caption, "<|endoftext|>"), learn=True)
        return row
    parts = {"direct": [], "recaption": ["recaption"], "think": ["think", "recaption"]}[mode]
    for part in parts:
        row.add(encode(f"<{part}>"))
        row.add(
            content(example.thought if part == "think" else example.caption) + encode(f"</{part}>"), learn=not blank
        )
    ratios = {name: f"<img_ratio_{i}>" for i, name in enumerate(scenes.SHAPES)}
    row.add(encode("<answer>", "<boi>", "<img_size_64>", ratios[shape]))
    if not blank:  # the row goes on with the batch's shape, as when a user fixes the size
        row.targets[-1] = encode(ratios[example.shape])[0]
    return row


def build(autoencoder: Autoencoder, tokenizer: Tokenizer) -> HunyuanImage3:
    config = Config(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=160,
        num_hidden_layers=5,
        num_attention_heads=5,
        num_key_value_heads=5,
        attention_head_dim=32,
        num_experts=4,
        moe_topk=2,
        num_shared_expert=1,
        moe_intermediate_size=128,
        max_position_embeddings=2048,
        rope_theta=100.0,
        patch_embed_hidden_dim=96,
        patch_embed_norm_groups=4,
        vae=autoencoder.config,
    )
    torch.manual_seed(0)
    model = HunyuanImage3(config, reads_tokens=True, writes_tokens=True, draws=True)
    del model.vae
    for name, weight in model.named_parameters():
        if any(last in name for last in ("o_proj", "down_proj", "out_layers.3", "final_layer.model.1.2")):
            nn.init.zeros_(weight)
        elif "wte" in name or "experts" in name:
            nn.init.normal_(weight, std=0.5 if "wte" in name else 0.045)
    return model


def _forward(model: HunyuanImage3, rows: list[Row], images: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The last hidden states of the text, and of `images` [images, tokens, width], which follow the first rows."""
    lengths = torch.tensor([len(row.ids) for row in rows])
    longest, per_image = int(lengths.max()), images.shape[1]
    # Only attention sees padding. There a row is `longest` text slots and then its images' slots.
    slot = torch.arange(longest + IMAGES_PER_ROW * per_image)
    is_text = slot < lengths[:, None]
    is_image = (slot >= longest) & (torch.arange(len(rows)) < DRAWING_ROWS)[:, None]
    places = torch.cat([is_text.flatten().nonzero(), is_image.flatten().nonzero()]).squeeze(1)
    image, within = (slot - longest) // per_image, (slot - longest) % per_image
    causal = slot[:, None] >= slot
    same_image = (image[:, None] == image) & (slot >= longest) & (causal | (within > 0)[:, None])
    mask = ((causal & is_text[:, None]) | same_image)[:, None]

    def attend(layer: int, *qkv: Tensor) -> Tensor:
        padded = (x.new_zeros(is_text.numel(), *x.shape[1:]).index_copy_(0, places, x) for x in qkv)
        queries, keys, values = (x.unflatten(0, is_text.shape).transpose(1, 2) for x in padded)
        seen = F.scaled_dot_product_attention(queries, keys, values, mask)
        return seen.transpose(1, 2).flatten(0, 1).index_select(0, places)

    positions = [rope.text_positions(torch.arange(len(row.ids))) for row in rows]
    positions += [rope.image_positions(len(row.ids), 1, grid).repeat(IMAGES_PER_ROW, 1) for row in rows[:DRAWING_ROWS]]
    text = model.model.wte(torch.tensor([token for row in rows for token in row.ids]))
    hidden = model.model(torch.cat([text, images.flatten(0, 1)]), model.rotation(torch.cat(positions)), attend)
    return hidden[: len(text)], hidden[len(text) :].view_as(images)


def _imbalance(scores: Tensor) -> Tensor:
    """1 when a router spreads its tokens evenly, and more otherwise."""
    load = scores.topk(2).indices.flatten().bincount(minlength=scores.shape[1]) / (2 * len(scores))
    return scores.shape[1] * (load * scores.softmax(-1).mean(0)).sum()


@torch.no_grad()
def _encoded_scenes(autoencoder: Autoencoder, file: Path) -> dict[str, Tensor]:
    """For each shape, [seen subjects, scenes, channels, h, w]."""

    def encode(subject: scenes.Subject, shape: str) -> Tensor:
        rng = random.Random(f"{subject} {shape}")
        pixels = scenes.to_pixels([scenes.render(subject, shape, rng) for _ in range(SCENES_PER_SUBJECT)])
        return torch.cat([autoencoder.encoder(part) for part in pixels.split(32)]).contiguous()

    if not file.exists():
        save_file({shape: torch.stack([encode(s, shape) for s in scenes.SEEN]) for shape in scenes.SHAPES}, file)
    return load_file(file)


def train_transformer(work: Path, autoencoder: Autoencoder, tokenizer: Tokenizer) -> HunyuanImage3:
    model = build(autoencoder, tokenizer)
    router_scores: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda module, inputs, scores: router_scores.append(scores))
    encoded = _encoded_scenes(autoencoder, work / "latents.safetensors")

    def losses(rng: random.Random) -> Losses:
        shape = scenes.random_shape(rng)
        subjects = rng.choices(scenes.SEEN, k=DRAWING_ROWS)
        modes = rng.choices(["direct", "recaption", "think"], [4, 4, 2], k=DRAWING_ROWS)
        rows = [
            _row(tokenizer, s, shape, mode, rng.random() < 0.1, rng) for s, mode in zip(subjects, modes, strict=True)
        ]
        for subject in rng.choices(scenes.HELD_OUT, k=TEXT_ROWS):
            rows.append(_row(tokenizer, subject, shape, rng.choice(["recaption", "think"]), False, rng))
        rows.append(_row(tokenizer, rng.choice(scenes.SUBJECTS), shape, "answer", False, rng))

        which = torch.tensor([scenes.SEEN.index(subject) for subject in subjects]).repeat_interleave(IMAGES_PER_ROW)
        clean = encoded[shape][which, torch.randint(SCENES_PER_SUBJECT, which.shape)]
        grid = (clean.shape[2], clean.shape[3])
        noise, sigma = torch.randn_like(clean), torch.sigmoid(0.7 + 1.2 * torch.randn(len(clean)))
        step = StepInputs(sigma, sigma, torch.ones_like(sigma))
        router_scores.clear()
        text, images = _forward(model, rows, model.embed(clean.lerp(noise, sigma[:, None, None, None]), step), grid)
        targets = torch.tensor([target for row in rows for target in [*row.targets[1:], NO_TARGET]])
        learned = targets != NO_TARGET
        return {
            "flow": F.mse_loss(model.output(images, step, grid), noise - clean),
            "text": 0.15 * F.cross_entropy(model.logits(text[learned]), targets[learned]),
            "balance": 0.002 * torch.stack([_imbalance(scores) for scores in router_scores]).mean(),
        }

    train(model, losses, STEPS, 3e-3, work / "transformer.safetensors")
    return model
