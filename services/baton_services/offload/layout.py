"""Which of a network's weights stay on the device, which come for its turn, and which come block by block."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from baton_services.weights.build import Component, Work

_CONTAINER_SHARE = 0.9  # a module with this much of its weights in lists is a row of blocks, as a UNet's level is
SLOTS = 2  # the block that runs, and the one that is on its way


def stays(weight: Tensor) -> bool:
    """Biases, norms and other vectors are a thousandth of a network, and code reads some outside any `forward`."""
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return is_plain and weight.numel() <= max(weight.shape, default=1)


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The members of the network's lists of layers. One that shares a weight with another part is no block."""
    uses = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))

    def is_separate(block: nn.Module) -> bool:
        own = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
        return all(count == uses[key] for key, count in own.items())

    return [block for block in _innermost(network) if _moving(block) and is_separate(block)]


def _innermost(module: nn.Module) -> Iterator[nn.Module]:
    for member in _members(module):
        if sum(map(_moving, _members(member))) > _CONTAINER_SHARE * _moving(member):
            yield from _innermost(member)
        else:
            yield member


def _members(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [member for child in module.children() for member in _members(child)]


def _moving(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not stays(weight))


def component_of(work: Work, networks: Sequence[nn.Module], weight_bytes: int, itemsize: int) -> Component:
    """Sizes up networks that are on the meta device, and take `weight_bytes` once they are loaded.

    Quantization may have made them smaller than `itemsize` says. What lies outside the blocks counts in full.
    """
    staying = itemsize * sum(weight.numel() for own in networks for weight in own.parameters() if stays(weight))
    whole = weight_bytes - staying
    blocks = [_moving(block) for network in networks for block in blocks_of(network)]
    outside = itemsize * (sum(map(_moving, networks)) - sum(blocks))
    largest = min(itemsize * max(blocks), whole * max(blocks) // sum(blocks)) if blocks else 0
    return Component(work, staying, whole, outside + SLOTS * largest if work != "decode" else whole)
