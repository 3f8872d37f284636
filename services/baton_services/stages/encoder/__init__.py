"""The stage that turns a prompt into the hidden states that a DiT draws from."""
