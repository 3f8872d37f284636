"""Pipelines that bitsandbytes and torchao have quantized, by way of diffusers and transformers."""

import shutil
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import diffusers
import torch
import transformers
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer
from torchao import quantization as ao

from baton_services.weights import bnb

BNB = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
    "int8, weights only": {"load_in_8bit": True},
}
TORCHAO = {"ao-int8": ao.Int8WeightOnlyConfig, "ao-fp8": ao.Float8WeightOnlyConfig}


def quantized_copy(pipeline, folder, kind, target):
    """The library quantizes and saves every network but the autoencoder. Returns them as it loads them again."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    with ExitStack() as patches:
        for quantizer in (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):  # they ask for a GPU, and need none
            patches.enter_context(patch.object(quantizer, "validate_environment"))
        return {
            part: _quantized(type(own), folder / part, kind, target / part)
            for part, own in pipeline.components.items()
            if isinstance(own, torch.nn.Module) and part != "vae"
        }


def _quantized(network_class, folder, kind, target):
    library = transformers if issubclass(network_class, transformers.PreTrainedModel) else diffusers
    settings = library.BitsAndBytesConfig(**BNB[kind]) if kind in BNB else library.TorchAoConfig(TORCHAO[kind]())
    options = {"dtype": torch.float32} | ({"device_map": {"": "cpu"}} if kind in BNB else {})
    shutil.rmtree(target)
    network_class.from_pretrained(folder, quantization_config=settings, **options).save_pretrained(target)
    network = network_class.from_pretrained(target, **options)
    for layer in network.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel of bitsandbytes is in bfloat16
        if kind.endswith("weights only") and hasattr(layer, "state"):
            weight = bnb.functional().int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
            layer.forward = partial(torch.nn.functional.linear, weight=weight, bias=layer.bias)
    return network
