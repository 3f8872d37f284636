"""A worker's peak memory while it loads the mid-size HunyuanImage-3 from an 8-bit repo, against the repo's size."""

import tempfile
from pathlib import Path

from tests.benchmarks.common import Row, mid_size_folder, peak_memory
from tests.benchmarks.loading import after_imports
from tests.support.eight_bits import LAYOUTS, save_in
from tests.support.processes import running


def measure():
    imports = after_imports(int8=False)
    for layout, title in (("per tensor", "scaled float8"), ("bitsandbytes", "bitsandbytes int8")):
        with tempfile.TemporaryDirectory() as temporary:
            folder = save_in(LAYOUTS[layout], Path(temporary, "model"), source=mid_size_folder())
            stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
            for kind in ("ar", "dit"):
                with running("worker", kind, folder, "--dtype=bfloat16", "--device=cpu") as worker:
                    worker.wait_for_record("model loaded")
                    peak = peak_memory(worker.process.pid) - imports
                detail = f"{peak / 2**20:.0f} MiB above the imports for {stored / 2**20:.0f} MiB"
                name = f"Peak memory while loading / checkpoint, HunyuanImage-3's {kind} from {title}"
                yield Row(name, peak / stored, detail, at_most=1.3)
