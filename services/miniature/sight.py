"""Gives the trained transformer a vision tower, and teaches it to move an object to another place and to name it."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from baton_gateway.planning.families.hunyuan_views import tower_size
from baton_services.models.hunyuan_image3 import vision
from baton_services.models.hunyuan_image3.config import AlignerConfig, ProcessorConfig
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from miniature import language, scenes
from miniature.autoencoder import Autoencoder
from miniature.optimize import Losses, train
from miniature.rows import IMAGES_PER_ROW, Row, Shown, build_row
from miniature.scenes import SEEN, Subject
from miniature.transformer import SCENES_PER_SUBJECT, batch_losses, encoded_scenes, random_mode, text_to_image

STEPS = 2000
DRAWING_ROWS, EDITS, QUESTIONS = 10, 6, 5
LATENT_NOISE = 0.3  # the most, in deviations. It teaches the model to read its own pictures too
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_patches": 9,
    "patch_size": 16,
}


def _add_tower(model: HunyuanImage3) -> None:
    config = model.config
    config.vit, config.vit_aligner = TOWER, AlignerConfig(input_dim=TOWER["hidden_size"])
    config.vit_processor = ProcessorConfig(max_num_patches=TOWER["num_patches"])
    torch.manual_seed(0)
    model.vision_model, model.vision_aligner = (
        vision.build_tower(TOWER),
        vision.Aligner(config.vit_aligner, model.width),
    )


def train_sight(work: Path, model: HunyuanImage3, autoencoder: Autoencoder, tokenizer: Tokenizer) -> HunyuanImage3:
    _add_tower(model)
    drawn = encoded_scenes(autoencoder, work / "latents.safetensors")
    nudged = encoded_scenes(autoencoder, work / "nudged-latents.safetensors", nudged=True)
    separator = torch.tensor(tokenizer.token_to_id("<joint_img_sep>"))

    def show(sources: list[tuple[Subject, int]], shape: str) -> list[Shown]:
        latents = torch.stack([nudged[shape][SEEN.index(subject), number] for subject, number in sources])
        latents += LATENT_NOISE * torch.rand(len(latents), 1, 1, 1) * torch.randn_like(latents)
        size = tower_size(scenes.SHAPES[shape], TOWER["patch_size"], TOWER["num_patches"])
        pictures = [scenes.numbered(subject, shape, number, nudged=True) for subject, number in sources]
        small = [torch.from_numpy(np.array(picture.resize(size, Image.Resampling.BILINEAR))) for picture in pictures]
        positions = model.image_positions(0, [torch.empty(scenes.SHAPES[shape][::-1]), small[0]])
        return [Shown(shape, own, positions) for own in model.embed_images(separator, latents, small)]

    def losses(rng: random.Random) -> Losses:
        shape = scenes.random_shape(rng)
        shape_in = shape if rng.random() < 0.85 else scenes.random_shape(rng)
        sources = [(rng.choice(SEEN), rng.randrange(SCENES_PER_SUBJECT)) for _ in range(EDITS + QUESTIONS)]
        edits, questions, edited = list[Row](), [], []
        for (source, number), shown in zip(sources, show(sources, shape_in), strict=True):
            if len(edits) < EDITS:
                target = rng.choice([subject for subject in SEEN if subject.thing == source.thing])
                example = language.edit(source, target.place, shape_in, rng)
                edits.append(build_row(tokenizer, example, shape, random_mode(rng), rng, rng.random() < 0.1, shown))
                edited += [drawn[shape][SEEN.index(target), number]] * IMAGES_PER_ROW
            else:
                example = language.question(source, shape_in, rng)
                questions.append(build_row(tokenizer, example, shape, "answer", rng, shown=shown))
        rows, clean = text_to_image(tokenizer, drawn[shape], shape, DRAWING_ROWS, rng)
        return batch_losses(model, edits + rows + questions, torch.cat([torch.stack(edited), clean]))

    train(model, losses, STEPS, 1.5e-3, work / "sight.safetensors")
    return model
