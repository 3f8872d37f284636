"""The gateway: it owns the tokenizer and the topology, and holds no weights."""
