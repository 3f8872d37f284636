"""Tensors between stages, and between a device and the host."""
