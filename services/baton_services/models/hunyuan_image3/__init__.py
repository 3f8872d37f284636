"""HunyuanImage-3: one mixture-of-experts transformer that writes text and denoises images."""

import torch

from baton.checkpoint import Checkpoint
from baton.errors import unusable
from baton.topology import Kind
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.models.weights import Loaded, load_weights


def load(checkpoint: Checkpoint, kind: Kind, own_prefix: bool, device: torch.device, dtype: torch.dtype) -> Loaded:
    config, writes = checkpoint.parse("config.json", Config), kind == "ar"
    try:
        with torch.device("meta"):
            model = HunyuanImage3(config, reads_tokens=writes or own_prefix, writes_tokens=writes, draws=not writes)
    except ValueError as error:
        raise unusable(f"the sizes in {checkpoint.file('config.json')} do not make a model: {error}") from error
    return load_weights(
        model.eval(), checkpoint, device, dtype, "model.layers.", [] if writes else ["model.wte.weight"]
    )
