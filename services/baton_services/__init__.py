"""The workers: the shell that they share, the AR and DiT stages, and the models."""
