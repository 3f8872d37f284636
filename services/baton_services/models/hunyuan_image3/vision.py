"""An input image's vision tokens: transformers' SigLIP2, and the aligner behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from baton_services.models.hunyuan_image3.config import AlignerConfig, ProcessorConfig


def build_tower(keys: dict[str, Any]) -> nn.Module:
    from transformers import Siglip2VisionConfig, Siglip2VisionModel  # slow to import, and most DiT workers have none

    own = {"use_return_dict", "torch_dtype", "_attn_implementation"}
    sizes = {key: value for key, value in keys.items() if key not in own}
    sizes.update(vision_use_head=False, attn_implementation="sdpa")
    return Siglip2VisionModel(Siglip2VisionConfig(**sizes))


class Aligner(nn.Module):
    def __init__(self, config: AlignerConfig, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(config.input_dim, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def tower_inputs(config: ProcessorConfig, pictures: Sequence[Tensor], like: Tensor) -> dict[str, Tensor]:
    """pictures: uint8 [height, width, 3], already at the tower's size."""
    from transformers import Siglip2ImageProcessorPil

    processor = Siglip2ImageProcessorPil(**config.model_dump(), do_resize=False)
    inputs = processor([picture.numpy() for picture in pictures], input_data_format="channels_last")
    tensors = {name: torch.stack([torch.as_tensor(row) for row in rows]) for name, rows in inputs.items()}
    return {name: x.to(like) if x.is_floating_point() else x.to(like.device) for name, x in tensors.items()}
