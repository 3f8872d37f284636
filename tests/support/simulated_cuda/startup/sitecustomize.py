"""Python imports this as it starts, before Baton, when this folder is on PYTHONPATH."""

from importlib import import_module

import_module("tests.support.simulated_cuda.patches").install()
import_module("tests.support.simulated_cuda.expert_stand_ins").install()  # it imports Baton, so it comes second
