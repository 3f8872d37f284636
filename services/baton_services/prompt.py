"""A plan's prompt, checked against the model."""

from collections.abc import Iterable

from baton.errors import check_range, invalid
from baton.v1.stage_pb2 import Prompt
from baton_services.kv.row import Row
from baton_services.models.interfaces import SequenceModel


def check_ids(field: str, ids: Iterable[int], model: SequenceModel) -> None:
    ids = list(ids)
    for extreme in (min(ids, default=0), max(ids, default=0)):
        check_range(field, extreme, 0, model.vocab_size - 1)


def longest_row(prompt: Prompt) -> int:
    return max(len(prompt.ids), len(prompt.unconditional_ids))


def rows_of(prompt: Prompt, model: SequenceModel) -> list[Row]:
    """The conditional row and, if there is one, the unconditional row."""
    if not (prompt.ids and longest_row(prompt) <= model.context_length):
        raise invalid("prompt", f"has {longest_row(prompt)} tokens; this model takes 1 to {model.context_length}")
    rows = [Row(list(ids), prompt.cache_salt) for ids in (prompt.ids, prompt.unconditional_ids) if ids]
    for row in rows:
        check_ids("prompt", row.ids, model)
    return rows
