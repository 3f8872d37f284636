"""Trains the transformer on both of its jobs at once: cross-entropy on the text, and flow matching on the images."""

import random
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.models.hunyuan_image3.moe import Router
from baton_services.models.interfaces import Rows, StepInputs
from miniature import language, scenes
from miniature.autoencoder import Autoencoder
from miniature.optimize import Losses, train
from miniature.rows import IMAGES_PER_ROW, NO_TARGET, Row, build_row, run_rows

STEPS = 4000
DRAWING_ROWS = 16
TEXT_ROWS = 2  # held-out subjects: the model learns to write about them, and never sees them drawn
SCENES_PER_SUBJECT = 64  # for each shape, encoded once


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


def _imbalance(scores: Tensor) -> Tensor:
    """1 when a router spreads its tokens evenly, and more otherwise."""
    load = scores.topk(2).indices.flatten().bincount(minlength=scores.shape[1]) / (2 * len(scores))
    return scores.shape[1] * (load * scores.softmax(-1).mean(0)).sum()


@torch.no_grad()
def encoded_scenes(autoencoder: Autoencoder, file: Path, nudged: bool = False) -> dict[str, Tensor]:
    """For each shape, [seen subjects, scenes, channels, h, w]."""

    def encode(subject: scenes.Subject, shape: str) -> Tensor:
        pixels = scenes.to_pixels([scenes.numbered(subject, shape, i, nudged) for i in range(SCENES_PER_SUBJECT)])
        return torch.cat([autoencoder.encoder(part) for part in pixels.split(32)]).contiguous()

    if not file.exists():
        save_file({shape: torch.stack([encode(s, shape) for s in scenes.SEEN]) for shape in scenes.SHAPES}, file)
    return load_file(file)


def random_mode(rng: random.Random) -> str:
    return rng.choices(["direct", "recaption", "think"], [4, 4, 2])[0]


def text_to_image(
    tokenizer: Tokenizer, encoded: Tensor, shape: str, count: int, rng: random.Random
) -> tuple[list[Row], Tensor]:
    """`count` rows that draw, then some that only write; and the latents that the first should draw."""

    def row(subject: scenes.Subject, mode: str, blank: bool = False) -> Row:
        return build_row(tokenizer, language.example(subject, rng), shape, mode, rng, blank)

    subjects = rng.choices(scenes.SEEN, k=count)
    rows = [row(subject, random_mode(rng), rng.random() < 0.1) for subject in subjects]
    rows += [row(subject, rng.choice(["recaption", "think"])) for subject in rng.choices(scenes.HELD_OUT, k=TEXT_ROWS)]
    rows.append(row(rng.choice(scenes.SUBJECTS), "answer"))
    which = torch.tensor([scenes.SEEN.index(subject) for subject in subjects]).repeat_interleave(IMAGES_PER_ROW)
    return rows, encoded[which, torch.randint(SCENES_PER_SUBJECT, which.shape)]


def batch_losses(model: HunyuanImage3, rows: list[Row], clean: Tensor) -> Losses:
    grid, router_scores = (clean.shape[2], clean.shape[3]), []
    noise, sigma = torch.randn_like(clean), torch.sigmoid(0.7 + 1.2 * torch.randn(len(clean)))
    step = StepInputs(sigma, sigma, torch.ones_like(sigma), 1000 * sigma)
    with ExitStack() as hooks:
        for router in (module for module in model.modules() if isinstance(module, Router)):
            hooks.enter_context(router.register_forward_hook(lambda _, inputs, scores: router_scores.append(scores)))
        text, images = run_rows(
            model, rows, model.embed_latents(clean.lerp(noise, sigma[:, None, None, None]), step), grid
        )
    targets = torch.tensor([target for row in rows for target in [*row.targets[1:], NO_TARGET]])
    learned = targets != NO_TARGET
    return {
        "flow": F.mse_loss(model.output(images[:, model.leading :], Rows((), step, (), grid)), noise - clean),
        "text": 0.15 * F.cross_entropy(model.lm_head(model.model.ln_f(text[learned])), targets[learned]),
        "balance": 0.002 * torch.stack([_imbalance(scores) for scores in router_scores]).mean(),
    }


def train_transformer(work: Path, autoencoder: Autoencoder, tokenizer: Tokenizer) -> HunyuanImage3:
    model, encoded = build(autoencoder, tokenizer), encoded_scenes(autoencoder, work / "latents.safetensors")

    def losses(rng: random.Random) -> Losses:
        shape = scenes.random_shape(rng)
        return batch_losses(model, *text_to_image(tokenizer, encoded[shape], shape, DRAWING_ROWS, rng))

    train(model, losses, STEPS, 3e-3, work / "transformer.safetensors")
    return model
