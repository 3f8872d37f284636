"""GLM-Image's AR stage: the language model, and the tokenizer that turns an input picture into its image tokens."""

import hashlib
from collections.abc import Sequence
from typing import Any

import transformers
from torch import Tensor, nn

from baton.config.checkpoint import Checkpoint
from baton.errors import invalid, unusable
from baton_services.models.causal_lm.model import CausalLm
from baton_services.models.causal_lm.probe import adapt
from baton_services.models.interfaces import KvShape
from baton_services.weights.build import BuildConfig
from baton_services.weights.identity import combine, digest
from baton_services.weights.parts import Parts


class Prior:
    def __init__(self, parts: Parts) -> None:
        self._checkpoint = parts.checkpoint
        self._network = parts.encoder("vision_language_encoder", attn_implementation="eager")
        self._tower = parts.set_aside(self._network, "model.visual")
        self._quantizer = parts.set_aside(self._network, "model.vqmodel")
        text = self._network.config.text_config
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.kv_shape = KvShape(text.num_hidden_layers, text.num_key_value_heads, head_dim)
        self.context_length: int = text.max_position_embeddings
        self.adaptable: dict[str, nn.Module] = {}

    def ready(self, build: BuildConfig) -> CausalLm:
        model: Any = adapt(self._network, build.backends)
        model.takes_embeddings, model.adaptable = False, self.adaptable
        self._tower.set_attn_implementation("sdpa")  # only now, since `adapt` also sets it in the tower's configuration
        table = self._network.get_input_embeddings()
        model.image_tokenizer = VqTokenizer(_image_processor(self._checkpoint), self._tower, self._quantizer, table)
        return model


def _image_processor(checkpoint: Checkpoint) -> Any:
    """None if this worker's copy of the checkpoint has no processor. It can then still draw from text."""
    try:
        return transformers.GlmImageImageProcessorPil.from_pretrained(**checkpoint.source, subfolder="processor")
    except OSError:
        return None


class VqTokenizer(nn.Module):
    """An `ImageTokenizer`: each of the vision tower's outputs becomes the id of the nearest entry of a codebook."""

    def __init__(self, processor: Any, tower: Any, quantizer: Any, table: nn.Embedding) -> None:
        super().__init__()
        self._processor, self._tower, self._quantizer = processor, tower, quantizer
        weights_id = combine({name: digest(weight) for name, weight in self.named_parameters()})
        settings = processor.to_json_string() if processor else ""
        self.identity = hashlib.sha256(f"{weights_id} {settings}".encode()).digest()
        self._table = table  # the language model's, so it comes after the hash

    def check(self, views: Sequence[Tensor], tokens: int) -> None:
        if self._processor is None:
            raise unusable("the AR worker's copy of the model has no processor folder, which input images need")
        patch, shapes = self._tower.patch_size, [list(view.shape) for view in views]
        if len(views) != 1 or shapes[0][2:] != [3] or shapes[0][0] * shapes[0][1] != tokens * patch**2:
            raise invalid("features.views", f"must be one picture of {tokens} patches of {patch}x{patch}, got {shapes}")

    def tokenize(self, views: Sequence[Tensor]) -> Tensor:
        [view] = views
        inputs = self._processor(view.numpy(), do_resize=False, input_data_format="channels_last", return_tensors="pt")
        _, h, w = inputs["image_grid_thw"][0].tolist()
        patches = inputs["pixel_values"].to(self._tower.device, self._tower.dtype)
        hidden = self._tower(patches, grid_thw=inputs["image_grid_thw"].to(patches.device)).last_hidden_state
        return self._quantizer.encode(hidden.T.reshape(1, -1, h, w).contiguous()).image_tokens.cpu()

    def embed(self, ids: Tensor) -> Tensor:
        return self._table(ids.to(self._table.weight.device))
