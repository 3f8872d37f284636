"""Data, training and scoring of the bundled miniature. `make miniature` runs it; the wheel holds only the result."""
