"""Copies of a HunyuanImage-3 checkpoint in the 8-bit layouts that are published.

Each layout turns a matrix into its stored tensors, by the last part of their names, and the floats that they stand for.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tests.support.cases import CHECKPOINT, checkpoint_copy

E4M3 = torch.float8_e4m3fn
BLOCK = [40, 24]  # they divide neither the tiny model's sides nor its ranks' shares


def cast(dtype):
    return lambda matrix: ({"weight": matrix.to(dtype)}, matrix.to(dtype).float())


def per_tensor(matrix):
    """As ModelOpt, AngelSlim and AutoFP8 save it."""
    scale = matrix.abs().max() / 448
    values = (matrix / scale).to(E4M3)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.02)}, values.float() * scale


def compressed_tensors(**weights):
    """Written and widened by the library, with scales in bfloat16."""

    def convert(matrix):
        from compressed_tensors.compressors import NaiveQuantizationCompressor as Compressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        groups = matrix.unflatten(1, (-1, weights.get("group_size", matrix.shape[1])))
        scale = (groups.abs().amax(2) / (448 if weights["type"] == "float" else 127)).bfloat16()
        stored = Compressor.compress({"weight": matrix, "weight_scale": scale}, scheme)
        floats = Compressor.decompress(stored | {"weight_scale": scale.float()}, scheme)["weight"]
        zeros = torch.zeros_like(scale, dtype=stored["weight"].dtype)  # which its older releases save
        return stored | {"weight_zero_point": zeros}, floats

    return Layout(convert, {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})


def blocks(matrix):
    """As transformers' fine-grained fp8 has it, with short blocks at the edges."""
    tiles = [rows.split(BLOCK[1], 1) for rows in matrix.split(BLOCK[0])]
    scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
    spread = torch.kron(scales, torch.ones(BLOCK))[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / spread).to(E4M3)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def bitsandbytes(matrix):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(*matrix.shape[::-1], bias=False, has_fp16_weights=False)
    layer.weight = bnb.nn.Int8Params(matrix.half(), requires_grad=False)
    stored = layer.to("cpu").state_dict()
    return stored, bnb.functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"])


def in_blocks(name, weight):
    return name.startswith("model.layers.") and weight.ndim == 2 and ".wg." not in name


def all_linear_but_attention(name, weight):
    """The published bitsandbytes repos keep attention in floats, and not the routers or the head."""
    return weight.ndim == 2 and name.startswith(("model.layers.", "lm_head.", "time_embed.")) and "attn" not in name


@dataclass(frozen=True)
class Layout:
    convert: Any
    config: Any = None
    takes: Any = in_blocks


LAYOUTS = {
    "e4m3": Layout(cast(E4M3), takes=lambda name, weight: not name.startswith("vae.")),
    "e5m2": Layout(cast(torch.float8_e5m2)),
    "per tensor": Layout(per_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "per row": compressed_tensors(type="float", strategy="channel"),
    "blocks": Layout(blocks, {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "int8": compressed_tensors(type="int", strategy="channel"),
    "int8 groups": compressed_tensors(type="int", strategy="group", group_size=16),
    "bitsandbytes": Layout(
        bitsandbytes, {"quant_method": "bitsandbytes", "load_in_8bit": True}, all_linear_but_attention
    ),
}


def write_shards(folder, shards):
    for filename, tensors in shards.items():
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / filename)
    weight_map = {name: filename for filename, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def read_shards(folder):
    return {
        path.name: {name: tensor.clone() for name, tensor in load_file(path).items()}
        for path in sorted(folder.glob("*.safetensors"))
    }


def save_in(layout, folder, widened_folder=None, source=CHECKPOINT):
    """`widened_folder` gets a float checkpoint of the same values."""
    narrow, wide = {}, {}
    for filename, tensors in read_shards(source).items():
        narrow[filename], wide[filename] = {}, {}
        for name, weight in tensors.items():
            layer, _, last = name.rpartition(".")
            stored, floats = (
                layout.convert(weight.float()) if layout.takes(name, weight) else ({"weight": weight}, weight)
            )
            narrow[filename] |= {f"{layer}.{last if key == 'weight' else key}": own for key, own in stored.items()}
            if widened_folder:
                wide[filename][name] = floats
    config = {"quantization_config": layout.config} if layout.config else None
    write_shards(checkpoint_copy(folder, config, source=source), narrow)
    if widened_folder:
        write_shards(checkpoint_copy(widened_folder, source=source), wide)
    return folder
