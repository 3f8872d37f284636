"""The three kinds of stage: autoregressive, encoder and diffusion."""
