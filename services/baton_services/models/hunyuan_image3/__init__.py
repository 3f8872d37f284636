"""HunyuanImage-3: one mixture-of-experts transformer that writes text and denoises images."""

from functools import partial

import torch
from torch import nn

from baton.checkpoint import Checkpoint
from baton.errors import unusable
from baton.topology import Kind
from baton_services.models.adapters import Update
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.models.hunyuan_image3.moe import Experts
from baton_services.models.peft_files import Target
from baton_services.models.weights import Loaded, load_weights

_FOR_PROMPTS = ("model.wte.", "vae.encoder.", "vision_")  # a DiT worker holds these only with no AR stage


def load(checkpoint: Checkpoint, kind: Kind, own_prefix: bool, device: torch.device, dtype: torch.dtype) -> Loaded:
    config, writes = checkpoint.parse("config.json", Config), kind == "ar"
    try:
        with torch.device("meta"):
            model = HunyuanImage3(config, reads_tokens=writes or own_prefix, writes_tokens=writes, draws=not writes)
    except ValueError as error:
        raise unusable(f"the sizes in {checkpoint.file('config.json')} do not make a model: {error}") from error
    return load_weights(model.eval(), checkpoint, device, dtype, "model.layers.", () if writes else _FOR_PROMPTS)


def adapter_targets(model: HunyuanImage3) -> dict[str, Target]:
    """By the publisher's names, in which each expert is a module."""
    targets = {}
    for name, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, nn.Linear):
            shape = module.out_features, module.in_features
            targets[name] = Target(shape, module.weight.dtype, partial(Update.attach, layer=module))
        elif isinstance(module, Experts):
            for projection, stack in module.named_parameters():
                for expert in range(len(stack)):
                    attach = partial(module.updates.__setitem__, (expert, projection))
                    targets[f"{name}.{expert}.{projection}"] = Target(stack[expert].shape, stack.dtype, attach)  # type: ignore[arg-type]
    return targets
