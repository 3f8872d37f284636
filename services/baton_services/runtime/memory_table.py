"""The table in which a launcher's workers tell one another what they ask of their devices.

Each worker posts its row before it reads a weight. So the free memory in the first row is what all of them share, and
their plans do not depend on which loads first. A restarted worker finds its old row, and plans as it did before.
"""

import fcntl
import json
import os
import time
from typing import Any

from baton.config.settings import SharedTable

_POLL_S = 0.05


def exchange(table: SharedTable, own: Any, wait: bool) -> dict[int, Any]:
    """Posts a JSON value, unless this worker's slot has one. Returns each slot's so far or, with `wait`, all."""
    rows = _post(table, own)
    while wait and len(rows) < table.slots:  # if another worker fails to start, the launcher ends this one
        time.sleep(_POLL_S)
        rows = _post(table, own)
    return {int(slot): rows[slot] for slot in sorted(rows, key=int)}


def _post(table: SharedTable, own: Any) -> dict[str, Any]:
    fcntl.lockf(table.descriptor, fcntl.LOCK_EX, 1)  # the later bytes are locked by `offload.turns`
    try:
        rows = json.loads(os.pread(table.descriptor, os.fstat(table.descriptor).st_size, 0) or "{}")
        if str(table.slot) not in rows:
            rows[str(table.slot)] = own
            os.pwrite(table.descriptor, json.dumps(rows).encode(), 0)
        return rows
    finally:
        fcntl.lockf(table.descriptor, fcntl.LOCK_UN, 1)
