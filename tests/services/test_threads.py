import subprocess
import sys

PROGRAM = """
import os, time, torch
from baton_services.backends.threads import release_threads

def threads():
    time.sleep(0.2)
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(3)
counts = [threads()]
for _ in range(2):
    assert torch.ones(1 << 20).sum() == 1 << 20
    counts.append(threads())
    release_threads()
    counts.append(threads())
print([count - counts[0] for count in counts])
"""


def test_released_helpers_end_and_start_again():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert run.stdout == "[0, 2, 0, 2, 0]\n", run.stderr
