"""Gives the simulated devices and the kernels' stand-ins to the processes that these tests start."""

from importlib import import_module

import_module("tests.support.simulated_cuda.patches").install()  # before Baton is imported
import_module("tests.support.expert_stand_ins").install()
