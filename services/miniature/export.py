"""Writes a trained miniature as a checkpoint in the publisher's layout."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from baton_services.models.hunyuan_image3.config import Config

Shards = list[dict[str, Tensor]]


def write_checkpoint(
    folder: Path, config: Config, extra: dict[str, Any], defaults: dict[str, Any], tokenizer: Tokenizer, shards: Shards
) -> None:
    """`extra` holds the keys of config.json that only the gateway reads; `defaults` is generation_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        filename = f"model-{number:04}-of-{len(shards):04}.safetensors"
        save_file(
            {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()},
            folder / filename,
        )
        (folder / filename).chmod(0o644)
        index |= dict.fromkeys(tensors, filename)
    identity = {"architectures": ["HunyuanImage3ForCausalMM"], "model_type": "hunyuan_image_3_moe"}
    size = sum(tensor.nbytes for tensors in shards for tensor in tensors.values())
    tags = {"bos_token": "<|startoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    files = {
        "config.json": identity
        | config.model_dump()
        | {"vae_downsample_factor": [config.vae.ffactor_spatial] * 2}
        | extra,
        "generation_config.json": defaults,
        "model.safetensors.index.json": {"metadata": {"total_size": size}, "weight_map": index},
        "tokenizer_config.json": tags | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for filename, content in files.items():
        (folder / filename).write_text(json.dumps(content, indent=2) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
