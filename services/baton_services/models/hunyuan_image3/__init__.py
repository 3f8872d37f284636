"""HunyuanImage-3: one mixture-of-experts transformer that writes text and denoises images."""

from baton.checkpoint import Checkpoint
from baton.topology import Kind
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3

SHARED_WEIGHTS = "model.layers."


def build(checkpoint: Checkpoint, kind: Kind, own_prefix: bool) -> HunyuanImage3:
    config = checkpoint.parse("config.json", Config)
    writes = kind == "ar"
    return HunyuanImage3(config, reads_tokens=writes or own_prefix, writes_tokens=writes, draws=not writes)
