"""`make gpu-check`: the GPU tests and benchmarks from a bare checkout, with no network, in one report."""
