"""Python imports this as it starts, before Baton, when this folder is on PYTHONPATH."""

from tests.support.simulated_cuda.patches import install

install()
