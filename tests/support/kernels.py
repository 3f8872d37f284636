"""Triton without a GPU. `tests/conftest.py` turns its interpreter on, which runs kernels on the CPU.

The interpreter is right in float32 and float16. In bfloat16 its `tl.dot` gives garbage.
"""

import json
import os
import subprocess
import sys

_COMPILE = """
import json, pkgutil, sys
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for name, types, constants, options in json.load(sys.stdin):
    function = pkgutil.resolve_name(name)
    pointers = [function.arg_names.index(argument) for argument, kind in types.items() if kind.startswith("*")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}  # as a launch finds them
    source = ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    print(json.dumps({"ptx": kernel.asm["ptx"], "shared_bytes": kernel.metadata.shared}))
"""
HOPPER_SHARED_BYTES = 227 << 10


def compile_for_hopper(folder, kernels):
    """Builds each ("module:kernel", argument types, constants, launch options) in a process without the interpreter."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", _COMPILE]
    run = subprocess.run(command, input=json.dumps(kernels), env=env, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]
