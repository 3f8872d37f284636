"""Key/value state: the block store, the passes that fill it, and the prompt cache behind it."""
