"""Finds out how a model attends, and proves on its real weights that Baton computes what transformers does."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from baton.config.limits import NO_ID
from baton.errors import summary
from baton_services.backends.checked import Backends
from baton_services.backends.fp8 import narrowest_dtype
from baton_services.backends.packing import packing_called_layers
from baton_services.kv.features import Feature, Placeholder
from baton_services.kv.forward import Span, forward
from baton_services.kv.row import Row
from baton_services.kv.store import KvStore
from baton_services.models.causal_lm.model import ATTENTION, CausalLm, delegate_attention
from baton_services.models.interfaces import AttentionParams, KvShape
from baton_services.weights.pretrained import Unservable

_SURVEY = "baton_survey"
_LENGTHS = (11, 7)  # of the trial texts, which take a block each
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# The logits' root-mean-square error over their spread. Rounding stays below it; a wrong position or mask does not.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}

AttentionInterface.register(_SURVEY, delegate_attention)
# In the survey, a layer gets the width of its window (0 for none) in place of its mask.
AttentionMaskInterface.register(_SURVEY, lambda local_size=None, **_: torch.full((1, 1, 1, 1), local_size or 0))


def check_config(config: PreTrainedConfig) -> None:
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise Unservable("it has an encoder")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Unservable(f"it has layers of type {', '.join(sorted(others))}; Baton has full and sliding attention")


def adapt(network: PreTrainedModel, backends: Backends | None = None) -> CausalLm:
    """Switches the network from transformers' eager attention to Baton's, and checks that its logits still agree."""
    generator, tokens = torch.Generator().manual_seed(0), network.config.get_text_config().vocab_size
    texts = [torch.randint(tokens, (length,), generator=generator).to(network.device) for length in _LENGTHS]
    try:
        with packing_called_layers(network, backends):
            expected = torch.cat([network(input_ids=ids[None], use_cache=False).logits[0, -2:] for ids in texts])
        kv_shape, attention_params = _survey(network, texts[0])
        model = CausalLm(network, kv_shape, attention_params, context_length(network.config.get_text_config()))
        network.set_attn_implementation(ATTENTION)
        tolerance = _TOLERANCES[narrowest_dtype(network, network.dtype)]
        error = _error(_in_pieces(model, texts), expected)
        # Some models look a token's id up again in every layer, so its embedding cannot stand in for it.
        model.takes_embeddings = _error(_from_embeddings(model, texts[0]), expected[1]) <= tolerance
    except Unservable:
        raise
    except Exception as failure:
        raise Unservable(f"it does not run on a flat batch ({summary(failure)})") from failure
    if not error <= tolerance:
        raise Unservable(f"in a batch, its logits differ from transformers' own by {error:.1%}")
    return model


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected.cpu()).square().mean().sqrt() / expected.float().std(-1).mean())


def _from_embeddings(model: CausalLm, ids: Tensor) -> Tensor:
    given = Feature(b"", len(ids), embeddings=model.network.get_input_embeddings()(ids))
    store, row = KvStore(model, 1), Row([NO_ID] * len(ids), features=[Placeholder(0, given)])
    row.needs_logits = True
    store.reserve(row)
    return forward(model, store, [Span(row, 0, len(ids))]).logits[row]


def _survey(network: PreTrainedModel, ids: Tensor) -> tuple[KvShape, list[AttentionParams]]:
    attention_params, heads, widths = [], [], []

    def record(queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        untouched = attention_mask is not None and (attention_mask.numel(), attention_mask.dtype) == (1, torch.long)
        if not untouched or options.get("position_bias") is not None:
            raise Unservable("its attention has a mask or a bias of its own")
        scale = options.get("scaling") or queries.shape[3] ** -0.5
        window, softcap, sinks = int(attention_mask) or None, options.get("softcap"), options.get("s_aux")
        attention_params.append(AttentionParams(scale, window, softcap, sinks, queries.shape[1]))
        heads.append(keys.shape[1])
        widths.extend([keys.shape[3], values.shape[3]])
        return values.new_zeros(1, len(ids), queries.shape[1], values.shape[3])

    network.set_attn_implementation(_SURVEY)
    if network.config._attn_implementation == _SURVEY:
        network(input_ids=ids[None], use_cache=False, baton=record)
    if not attention_params:
        raise Unservable("it does not use transformers' attention interface")
    return KvShape(len(attention_params), max(heads), max(widths)), attention_params


def context_length(config: PreTrainedConfig) -> int:
    """The longest sequence that Baton serves.

    With LongRoPE it is the original length, past which the rotation of every token in the batch would change.
    """
    length = getattr(config, "max_position_embeddings", None)
    if not length:
        raise Unservable("its config.json gives no max_position_embeddings")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            length = min(length, parameters["original_max_position_embeddings"])
    return length


def _in_pieces(model: CausalLm, texts: list[Tensor]) -> Tensor:
    """The last two logits of each text, from passes that the texts share: two chunks, then one token."""
    store, rows = KvStore(model, len(texts)), [Row(ids[:-1].tolist()) for ids in texts]
    for row in rows:
        row.needs_logits = True
        store.reserve(row)
    forward(model, store, [Span(row, 0, 3) for row in rows])
    before_last = forward(model, store, [Span(row, 3, len(row.ids)) for row in rows]).logits
    for row, ids in zip(rows, texts, strict=True):
        row.ids.append(int(ids[-1]))
    last = forward(model, store, [Span(row, row.num_computed_tokens, len(row.ids)) for row in rows]).logits
    return torch.stack([logits[row] for row in rows for logits in (before_last, last)])
