"""The Python client, its options and its events."""
