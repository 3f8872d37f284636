"""LoRA adapters for a stock pipeline's networks. Baton applies them, since PEFT's would hold for every request."""

from collections.abc import Mapping, Sequence

from torch import nn

from baton_services.backends.lora import Update
from baton_services.stock.model import StockModel
from baton_services.stock.networks import is_autoencoder
from baton_services.weights import diffusers_lora
from baton_services.weights.components import CONTROLNET
from baton_services.weights.peft_files import Target, target_of


class Targets(dict[str, Target]):
    files: diffusers_lora.LoraFiles


def targets_of(model: StockModel, held: Sequence[str]) -> Targets:
    """The linear layers and plain convolutions of the networks that this stage holds."""
    adaptable = [
        name for name, own in model.networks.items() if not (is_autoencoder(own) or name.startswith(CONTROLNET))
    ]
    mixins = [kind.__name__ for kind in model.components.kind.__mro__ if kind.__name__.endswith("LoraLoaderMixin")]
    targets = Targets()
    unet_config = getattr(model.networks.get("unet"), "config", None)
    targets.files = diffusers_lora.LoraFiles(next(iter(mixins), None), tuple(adaptable), unet_config=unet_config)
    for network in set(adaptable) & set(held):
        for name, layer in model.networks[network].named_modules(prefix=network):
            if isinstance(layer, nn.Linear) or (type(layer) is nn.Conv2d and layer.groups == 1):
                targets[name] = target_of(layer, model.dtype)
    return targets


def read(source: str, targets: Mapping[str, Target]) -> tuple[dict[str, Update], str]:
    assert isinstance(targets, Targets)
    return diffusers_lora.read(source, targets, targets.files)
