"""HunyuanImage-3 checkpoints of any size with random weights."""

import torch
from tokenizers import Tokenizer

from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from miniature.export import write_checkpoint
from tests.support.cases import CHECKPOINT

SMALL_VAE = {
    "block_out_channels": [32, 32, 32, 32, 64],
    "latent_channels": 32,
    "layers_per_block": 0,
    "ffactor_spatial": 16,
    "ffactor_temporal": 1,
}


def write_random_checkpoint(folder, image_base_size, **keys):
    """It has the reference tokenizer. A greedy caption never ends by itself, so `max_tokens` sets its length."""
    config = Config(vae=SMALL_VAE, **keys)
    with torch.device("meta"):
        shapes = HunyuanImage3(config, reads_tokens=True, writes_tokens=True, draws=True).state_dict()
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, meta in shapes.items():
        values = torch.randn(meta.shape, generator=generator)
        scaled = values / meta[0].numel() ** 0.5 if meta.ndim > 1 else 0.1 * values + name.endswith("weight")
        tensors[name] = (values if "wte" in name else scaled).bfloat16()
    tokenizer = Tokenizer.from_file(str(CHECKPOINT / "tokenizer.json"))
    tensors["lm_head.weight"][tokenizer.token_to_id("</recaption>")] = 0
    extra, defaults = {"image_base_size": image_base_size}, {"sequence_template": "instruct"}
    write_checkpoint(folder, config, extra, defaults, tokenizer, [tensors])
    return tensors
