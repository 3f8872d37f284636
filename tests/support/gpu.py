"""What the tests under tests/gpu share."""

import os

import pytest

DEVICE = os.environ.get("DEVICE", "cuda")
# Against the reference's pictures. Random weights magnify rounding, and a near tie in a router changes the expert.
LEAST_PSNR = 30


def slow_except(values, *quick):
    """As parameters. `make test` simulates only the quick ones; a real device runs them all."""
    assert set(quick) <= set(values)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
