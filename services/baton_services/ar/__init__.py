"""The autoregressive stage."""
