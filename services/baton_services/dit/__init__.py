"""The diffusion stage."""
