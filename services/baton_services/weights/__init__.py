"""Reads, slices, converts and identifies checkpoints."""
