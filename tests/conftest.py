import os

import pytest
import torch
from hypothesis import settings

from tests.support.cases import CHECKPOINT
from tests.support.in_process import InProcess

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)  # tests run side by side, and threads that wait for a busy core spin

for name in [name for name in os.environ if name.startswith("BATON_")]:
    del os.environ[name]
os.environ["XDG_DATA_HOME"] = os.devnull  # so that the user's own calibrations play no part


@pytest.fixture(scope="session")
def tiny():
    return InProcess(CHECKPOINT)
