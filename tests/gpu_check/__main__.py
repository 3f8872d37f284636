"""`python -m tests.gpu_check WHEELS REPORT SECONDS` exits with 1 if any part fails or runs out of time."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.gpu_check.install import ROOT, pip_command, prepare
from tests.gpu_check.parts import Part, pytest_part, run_all


def all_parts(wheels, target):
    """A CUDA error spoils its process, so each file has its own. Compiling comes last, with the time that is left."""
    python = [sys.executable, "-m"]
    files = sorted(path.relative_to(ROOT) for path in (ROOT / "tests/gpu").glob("test_*.py"))
    return [
        Part("Wheels", pip_command(wheels, target), share=2),
        Part("Machine", [*python, "tests.gpu_check.machine"], share=2, prints_markdown=True),
        *(pytest_part(str(file), file, "-k", "not compile", share=4) for file in files),
        Part("HunyuanImage-3's layers", [*python, "tests.benchmarks", "real_width"], share=4, prints_markdown=True),
        Part("Offloading", [*python, "tests.benchmarks", "real_offload"], share=5, prints_markdown=True),
        Part("Against diffusers", [*python, "tests.benchmarks", "real_pipelines"], share=8, prints_markdown=True),
        pytest_part("Compiled", "tests/gpu", "-k", "compile", share=3),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder that `make gpu-wheels` fills")
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("seconds", type=float, help="the budget of all the parts together")
    arguments = parser.parse_args()
    wheels = arguments.wheels.resolve()
    if not any(wheels.glob("*.whl")):
        parser.error(f"{wheels} holds no wheels: run `make gpu-wheels` where there is a network, and bring the folder")
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder)
        passed = run_all(all_parts(wheels, target), prepare(target), arguments.seconds, arguments.report)
    print(f"The report is in {arguments.report}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
