import os
from pathlib import Path

from tests.support import expert_stand_ins, simulated_cuda

if simulated_cuda.is_installed():
    expert_stand_ins.install()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent / "startup"), os.environ["PYTHONPATH"]])
