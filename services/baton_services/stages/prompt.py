"""A plan's prompt and adapters, checked against the model."""

import hashlib
import json
from collections.abc import Iterable, Mapping

from baton.config.limits import NO_ID
from baton.errors import check_range, invalid, unavailable
from baton.rpc.tensors import from_message
from baton.v1.stage_pb2 import Prompt, PromptFeature
from baton_services.kv.features import Feature, Placeholder
from baton_services.kv.row import NO_LORAS, LoraSelection, Row
from baton_services.models.interfaces import SequenceModel
from baton_services.transfer.tensors import from_raw


def check_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    ids = list(ids)
    for extreme in (min(ids, default=0), max(ids, default=0)):
        check_range(field, extreme, 0, vocab_size - 1)


def check_adapter_versions(wanted: Mapping[str, str], loaded: Mapping[str, str]) -> None:
    """Behind a proxy, or after a restart, this may not be the worker that the gateway has heard from."""
    for name, version in wanted.items():
        if loaded.get(name) != version:
            raise unavailable(f"this worker does not have the version of adapter {name[:80]!r} that the plan is for")


def _cache_name(version: str, loaded: Mapping[str, str]) -> str:
    """The first part of an `adapter_version`, as stored entries have it, unless another adapter shares that."""
    identity = version.partition("-")[0]
    return version if any(other != version and other.startswith(identity) for other in loaded.values()) else identity


def select_loras(
    scales: Mapping[str, float], loaded: Mapping[str, str], pooled: Mapping[str, str] | None = None
) -> LoraSelection:
    """Checks a plan's adapters against the worker's.

    `loaded` has the hash of each that the worker was started with, and `pooled` of each of the plan's others.
    """
    pooled = pooled or {}
    if unknown := [name for name in scales if name not in loaded and name not in pooled]:
        raise invalid("adapters", f"this worker has no adapter {unknown[0][:80]!r}")
    if not scales:
        return NO_LORAS
    described = json.dumps(
        sorted((pooled.get(name) or _cache_name(loaded[name], loaded), scale.hex()) for name, scale in scales.items())
    )
    return LoraSelection(dict(scales), hashlib.sha256(described.encode()).digest())


def rows_of(prompt: Prompt, model: SequenceModel, loras: LoraSelection, before: Row | None = None) -> list[Row]:
    """The conditional row, which follows the tokens of `before`, and the unconditional row if there is one."""
    start_ids, start_features = (before.ids, before.features) if before else ([], [])
    longest = max(len(start_ids) + len(prompt.ids), len(prompt.unconditional_ids))
    if not (prompt.ids and longest <= model.context_length):
        raise invalid("prompt", f"has {longest} tokens; this model takes 1 to {model.context_length}")
    features = [(message, _feature(message, model)) for message in prompt.features]
    placeholders = [*start_features, *(Placeholder(len(start_ids) + message.start, own) for message, own in features)]
    rows = [Row([*start_ids, *prompt.ids], prompt.cache_salt, placeholders, loras)]
    if prompt.HasField("places"):
        places = from_raw(from_message("places", prompt.places))
        if places.ndim != 2 or places.is_floating_point() or len(places) < len(rows[0].ids):
            raise invalid("places", f"must be integers [{len(rows[0].ids)} or more, axes], got {list(places.shape)}")
        rows[0].position_ids = places.tolist()
    if prompt.unconditional_ids:
        placeholders = [
            Placeholder(message.unconditional_start, own)
            for message, own in features
            if message.HasField("unconditional_start")
        ]
        rows.append(Row(list(prompt.unconditional_ids), prompt.cache_salt, placeholders, loras))
    for row in rows:
        _check_row(row, model)
    return rows


def _feature(message: PromptFeature, model: SequenceModel) -> Feature:
    if message.views:
        views = [from_raw(from_message("features.views", view)) for view in message.views]
        if tokenizer := getattr(model, "image_tokenizer", None):
            tokenizer.check(views, message.length)
            return Feature(message.identity + tokenizer.identity, message.length, views, tokenizer=tokenizer)
        return Feature(message.identity, message.length, views)
    embeddings = from_raw(from_message("features.embeddings", message.embeddings))
    if embeddings.shape != (message.length, model.width):
        raise invalid("features.embeddings", f"must be [{message.length}, {model.width}], got {list(embeddings.shape)}")
    return Feature(message.identity, message.length, embeddings=embeddings)


def _check_row(row: Row, model: SequenceModel) -> None:
    end = 0
    for placeholder in row.features:
        if not end <= placeholder.start < placeholder.stop <= len(row.ids):
            raise invalid("features", "must lie within the prompt, in order")
        check_ids("prompt", row.ids[end : placeholder.start], model.vocab_size)
        check_ids(
            "prompt", (id_ for id_ in row.ids[placeholder.start : placeholder.stop] if id_ != NO_ID), model.vocab_size
        )
        end = placeholder.stop
    check_ids("prompt", row.ids[end:], model.vocab_size)
