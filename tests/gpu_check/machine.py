"""Prints the hardware and the versions, and fails if $DEVICE cannot be used."""

import importlib.metadata
import os
import platform
import shutil
import subprocess

import psutil
import torch

DEVICE = os.environ.get("DEVICE", "cuda")
_PACKAGES = ["baton-serve", "torch", "triton", "transformers", "diffusers", "torchao", "peft", "grpcio", "pytest"]


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


memory = psutil.virtual_memory().total / 2**30
print(f"- `DEVICE={DEVICE}`")
print(f"- {platform.platform()}, {psutil.cpu_count()} cores, {memory:.0f} GiB")
print(f"- Python {platform.python_version()}, CUDA {torch.version.cuda or 'absent'}")
print("- " + ", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
if shutil.which("nvidia-smi"):
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]
    for gpu in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
        print(f"- GPU, memory, capability, driver: {gpu}")
torch.ones(1, device=DEVICE).item()
