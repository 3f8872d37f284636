"""Bundles of weights, the search for blocks, and turns on a device."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import bitsandbytes as bnb
import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

from baton_services.backends import fp8, int4, int8
from baton_services.offload import turns
from baton_services.offload.bundle import Bundle
from baton_services.offload.layout import blocks_of
from tests.support.cases import ROOT
from tests.support.stock import tiny_unet


def quantized_by(module):
    def make(layer):
        layer.weight = nn.Parameter(module.quantized(layer.weight.data), requires_grad=False)
        return layer

    return make


def as_gguf(layer):
    kind, own = gguf.GGMLQuantizationType.Q4_0, GGUFLinear(64, 128, compute_dtype=torch.float32)
    own.weight = GGUFParameter(torch.from_numpy(gguf.quantize(np.array(layer.weight.tolist(), "f"), kind)), False, kind)
    return own


def as_bitsandbytes(kind, **options):
    def make(layer):
        own = kind(64, 128, **options)
        own.load_state_dict(layer.state_dict())
        return own.to("cpu")  # this quantizes it. In training mode it keeps the layout that a GPU has

    return make


FORMATS = {
    "plain": lambda layer: layer,
    **{module.__name__.rpartition(".")[2]: quantized_by(module) for module in (fp8, int4, int8)},
    "gguf": as_gguf,
    "nf4": as_bitsandbytes(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=True),
    "llm.int8": as_bitsandbytes(bnb.nn.Linear8bitLt, has_fp16_weights=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
@torch.inference_mode()
def test_a_layer_reads_its_weight_only_from_the_buffer_that_it_is_attached_to(name):
    def make():
        torch.manual_seed(0)
        return FORMATS[name](nn.Linear(64, 128).requires_grad_(False))

    x, layer = torch.randn(3, 64), make()
    wanted, bundle = make()(x), Bundle([layer])
    if name == "int8":  # torchao has a scale and a zero point for each row, and each list is padded to 512 bytes
        assert bundle.size == 64 * 128 + 2 * 512
    else:
        assert bundle.size <= 64 * 128 * (4 if name == "plain" else 1.1)
    for _ in range(2):
        buffer = torch.zeros(bundle.size, dtype=torch.uint8)
        bundle.attach(buffer)
        assert not torch.equal(layer(x), wanted)
        bundle.upload(buffer)
        assert torch.equal(layer(x), wanted)
        bundle.detach()
        buffer.zero_()
    assert torch.equal(layer(x), wanted)


def test_a_tied_weight_travels_once_and_a_kernel_keeps_its_layout():
    table, head, convolution = nn.Embedding(16, 8), nn.Linear(8, 16), nn.Conv2d(8, 16, 2)
    head.weight = table.weight
    strides = convolution.to(memory_format=torch.channels_last).weight.stride()
    bundle = Bundle([table, head, convolution])
    bundle.attach(torch.zeros(bundle.size, dtype=torch.uint8))
    assert bundle.size == 4 * (16 * 8 + 16 * 8 * 2 * 2)
    assert head.weight is table.weight
    assert convolution.weight.stride() == strides


def test_a_unets_blocks_are_its_levels_layers_and_a_layer_that_repeats_is_no_block():
    kinds = {type(block).__name__ for block in blocks_of(tiny_unet())}
    assert kinds == {"ResnetBlock2D", "Attention", "Downsample2D", "Upsample2D"}
    repeated, single = nn.Linear(4, 4), nn.Linear(4, 4)
    assert blocks_of(nn.ModuleList([repeated, single, repeated])) == [single]


class Guest:
    def __init__(self, name, note, failures=0):
        self.name, self.note, self.failures = name, note, failures

    def arrive(self):
        self.note(f"+{self.name}")
        if self.failures:
            self.failures -= 1
            raise torch.OutOfMemoryError

    def leave(self):
        self.note(f"-{self.name}")


def take_turns(shared, guest, count):
    for _ in range(count):
        shared.begin(guest)
        guest.note(f"={guest.name}")
        time.sleep(0.002)
        guest.note(f"={guest.name}")
        shared.end()


def check_one_at_a_time(notes):
    present = None
    for note in notes:
        assert present == (None if note[0] == "+" else note[1:])
        present = None if note[0] == "-" else note[1:]


def test_threads_take_turns_and_a_guest_that_fails_to_arrive_blocks_nobody():
    notes, shared = [], turns.Turns(torch.device("cpu"))
    with pytest.raises(torch.OutOfMemoryError):
        shared.begin(Guest("large", notes.append, failures=1))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: take_turns(shared, Guest(name, notes.append), 30), "ab"))
    check_one_at_a_time(notes)
    assert min(notes.count("+a"), notes.count("+b")) > 1
    notes.clear()
    take_turns(shared, Guest("c", notes.append), 3)
    assert notes.count("+c") == 1


OTHER_WORKER = """
import os, sys, types
torch = sys.modules["torch"] = types.SimpleNamespace(device=None, cuda=types.SimpleNamespace(set_device=id))
from baton_services.offload.turns import Turns
descriptor = int(sys.argv[1])
note = lambda text: os.write(descriptor, f"{text} ".encode())
guest = types.SimpleNamespace(arrive=lambda: note("+other"), leave=lambda: note("-other"))
shared = Turns(types.SimpleNamespace(index=0), descriptor)
for line in sys.stdin:
    shared.begin(guest)
    note("=other")
    print(flush=True)
    if line == "and end\\n":
        shared.end()
"""


def test_workers_take_turns_whether_the_one_on_the_device_is_idle_busy_or_dead(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(turns, "_SLICE_S", 0.05)
    with tempfile.TemporaryFile("a+", buffering=1) as file:
        guest = Guest("own", lambda text: print(text, file=file))
        shared = turns.Turns(torch.device("cuda:0"), os.dup(file.fileno()))  # its thread outlives the test
        command = [sys.executable, "-c", OTHER_WORKER, str(file.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT / "services", pass_fds=[file.fileno()], **pipes) as other:

            def others_turn(words="and end"):
                print(words, file=other.stdin, flush=True)
                assert other.stdout.readline()

            take_turns(shared, guest, 1)
            others_turn()
            take_turns(shared, guest, 1)
            (asking := threading.Thread(target=others_turn)).start()
            while asking.is_alive():
                take_turns(shared, guest, 1)
            others_turn("and keep it")
            shared.on_wait = other.kill
            take_turns(shared, guest, 1)
        file.seek(0)
        notes = file.read().split()
    check_one_at_a_time(notes[:-3])
    assert notes[-4:] == ["=other", "+own", "=own", "=own"]
