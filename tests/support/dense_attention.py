"""Paged attention by its definition, a row at a time and in float64."""

import torch


def dense_attention(queries, state, tables, starts, lengths, block_size, splits, scale, window, softcap, sinks):
    """It takes the kernel's arguments."""
    outputs = []
    for query, start, length in zip(queries.double(), starts.tolist(), lengths.tolist(), strict=True):
        seen = torch.arange(length)[-(window or length) :]
        history = state[:, tables[start + seen // block_size] * block_size + seen % block_size].double()
        keys, values = history.repeat_interleave(len(query) // state.shape[2], dim=2)  # [tokens, heads, d]
        scores = (keys * query).sum(2) * scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[None]])
        outputs.append((scores.softmax(0)[: len(seen), :, None] * values).sum(0))
    return torch.stack(outputs).to(queries.dtype)
