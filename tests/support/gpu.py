"""What the tests under tests/gpu share."""

import os

DEVICE = os.environ.get("DEVICE", "cuda")
# Against the reference's pictures. Random weights magnify rounding, and a near tie in a router changes the expert.
LEAST_PSNR = 30
