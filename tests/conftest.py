import gc
import os
from contextlib import suppress
from functools import cache

import pytest
import structlog
import torch
from hypothesis import settings

from baton.errors import BatonError
from baton_services.weights import bnb
from tests.support import simulated_cuda
from tests.support.cases import CHECKPOINT
from tests.support.in_process import InProcess
from tests.support.processes import use_fork_server
from tests.support.random_model import write_random_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)  # tests run side by side, and threads that wait for a busy core spin
# Rich's tracebacks, the default, take seconds to print the tensors in each frame.
structlog.configure([structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)])

for name in [name for name in os.environ if name.startswith("BATON_")]:
    del os.environ[name]
os.environ["XDG_DATA_HOME"] = os.devnull  # so that the user's own calibrations play no part
os.environ["OMP_WAIT_POLICY"] = "passive"  # for the workers that tests start, which keep their threads
if not torch.cuda.is_available() or simulated_cuda.is_installed():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
with suppress(BatonError):  # diffusers' own import of bitsandbytes would ask the hub for a kernel
    bnb.functional()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of lasting objects, which the collector would look through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    if any(item.path.parent.name in ("e2e", "deploy") for item in request.session.items):
        use_fork_server()


@pytest.fixture(scope="session")
def tiny():
    return InProcess(CHECKPOINT)


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """By a family's name: its tiny diffusers pipeline, and the folder that it is saved in."""
    from tests.support.pipelines import saved

    root = tmp_path_factory.mktemp("pipelines")
    return cache(lambda name: (saved(name, root / name), root / name))


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A quick model whose greedy caption goes on until `max_tokens`."""
    folder = tmp_path_factory.mktemp("models") / "endless"
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 4, "moe_topk": 2, "num_shared_expert": 2, "moe_intermediate_size": [24, 16]}
    rest = {"vocab_size": 640, "attention_head_dim": 8, "max_position_embeddings": 50_000, "patch_embed_hidden_dim": 32}
    write_random_checkpoint(folder, 256, **sizes, **experts, **rest)
    return folder
