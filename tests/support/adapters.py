"""Adapters that PEFT makes, saves and merges."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.cases import checkpoint_copy

HUNYUAN_LAYERS = r"model\.layers\..*\.(qkv_proj|o_proj|gate_and_up_proj|down_proj|wg)"


def with_adapter(network, folder, seed, strength=0.05, **keys):
    """Saves a random adapter, and gives the network with it in place."""
    torch.manual_seed(seed)
    tuned = get_peft_model(network, LoraConfig(**{"r": 4, "lora_alpha": 8} | keys))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=strength)
    tuned.save_pretrained(folder)
    return tuned


def merged(tuned, scale=1):
    for layer in tuned.modules():
        if hasattr(layer, "scale_layer"):
            layer.scale_layer(scale)
    return tuned.merge_and_unload().eval()


def linear_layers(checkpoint):
    """The transformer's matrices as modules, under the publisher's names."""
    root = torch.nn.Module()
    for shard in sorted(checkpoint.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.startswith("model.layers.") and weight.ndim == 2:
                *path, last, _ = name.split(".")
                parent = root
                for part in path:
                    if not hasattr(parent, part):
                        parent.add_module(part, torch.nn.Module())
                    parent = getattr(parent, part)
                parent.add_module(last, layer := torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
                layer.weight = torch.nn.Parameter(weight.float())
    return root


def checkpoint_with(network, source, folder):
    weights = network.state_dict()
    for shard in checkpoint_copy(folder, source=source).glob("*.safetensors"):
        save_file({name: weights.get(name, own).clone() for name, own in load_file(shard).items()}, shard)
    return folder
