"""Trains the miniature and writes it into the package: `python -m miniature.train WORK_FOLDER`.

It resumes from the checkpoints in WORK_FOLDER.
"""

import sys
from pathlib import Path

from tokenizers import Tokenizer

from baton.config.checkpoint import MINIATURE
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from miniature import language, scenes
from miniature.autoencoder import Autoencoder, train_decoder, train_jointly
from miniature.export import write_checkpoint
from miniature.sight import train_sight
from miniature.transformer import train_transformer

DEFAULTS = {
    "sequence_template": "instruct",
    "bot_task": "recaption",
    "use_system_prompt": "None",
    "drop_think": False,
    "do_sample": True,
    "temperature": 0.6,
    "top_k": 1024,
    "top_p": 0.95,
    "max_new_tokens": 96,
    "diff_infer_steps": 50,
    "diff_guidance_scale": 2.5,
    "flow_shift": 3.0,
    "inpaint_strength": 0.5,  # enough to change the object, which stays in its place
    "known_words": language.known_words(),
}


def main(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    tokenizer = language.build_tokenizer()
    autoencoder = train_decoder(work, train_jointly(work))
    model = train_transformer(work, autoencoder, tokenizer)
    export(train_sight(work, model, autoencoder, tokenizer), autoencoder, tokenizer)


def export(model: HunyuanImage3, autoencoder: Autoencoder, tokenizer: Tokenizer) -> None:
    # float16 halves the wheel, and keeps three more bits than bfloat16.
    transformer = {name: tensor if "gate.wg" in name else tensor.half() for name, tensor in model.state_dict().items()}
    vae = {name: tensor.half() for name, tensor in autoencoder.state_dict(prefix="vae.").items()}
    sizes = {"image_base_size": 64, "image_sizes": list(scenes.SHAPES.values())}
    write_checkpoint(MINIATURE, model.config, sizes, DEFAULTS, tokenizer, [transformer, vae])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
