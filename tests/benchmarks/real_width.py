"""A few blocks of the real model's width in bfloat16 on $DEVICE, against that device's own limits.

On a CPU it takes the mid-size model, which only shows that it runs.
"""

import os

import torch

from baton_services.backends.checked import Backends
from baton_services.kv.forward import Span, compute
from baton_services.kv.row import Row, blocks_for
from baton_services.kv.store import KvStore
from baton_services.models.hunyuan_image3.config import Config
from baton_services.models.hunyuan_image3.model import HunyuanImage3
from baton_services.runtime.device import use
from baton_services.stages.ar.backends import choose_backends
from tests.benchmarks.common import MID_SIZE, median_seconds
from tests.benchmarks.common import Row as Figure
from tests.benchmarks.denoise import block_flops
from tests.support.in_process import rows_on
from tests.support.random_model import SMALL_VAE
from tests.support.real_size import REAL

DEVICE = torch.device(os.environ.get("DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
SIZES, GRID, SIDE = (REAL, (64, 64), 8192) if ON_GPU else (MID_SIZE, (8, 8), 512)
LAYERS, PREFIX, ROUNDS = (4, 1024, 20) if ON_GPU else (2, 64, 2)
TARGET = 0.6 if ON_GPU else None


def random_model():
    config = Config(vae=SMALL_VAE, **SIZES | {"num_hidden_layers": LAYERS, "vocab_size": 1024})
    with torch.device("meta"):
        model = HunyuanImage3(config, reads_tokens=True, writes_tokens=True, draws=False).bfloat16()
    for layer in model.model.layers:
        layer.mlp.gate.float()
    torch.manual_seed(0)
    for name, weight in model.to_empty(device=DEVICE).requires_grad_(False).named_parameters():
        weight.normal_(0, 1 if "wte" in name else weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.fill_(1)
    model.model.choose_backends(Backends())
    return model


def seconds(*actions):
    synchronize = torch.get_device_module(DEVICE).synchronize
    return median_seconds(*(lambda action=action: (action(), synchronize()) for action in actions), rounds=ROUNDS)


def denoise(model, label):
    kv, like = model.kv_shape, model.lm_head.weight
    prefix = like.new_empty(kv.layers, 2, kv.heads, PREFIX, kv.head_dim).normal_()
    rows, hidden = rows_on(model, [prefix] * 2, GRID), like.new_empty(2, 1 + GRID[0] * GRID[1], model.width).normal_()
    a, b = like.new_empty(2, SIDE, SIDE).normal_()
    step_s, matmul_s = seconds(lambda: model.blocks(hidden, rows), lambda: [a @ b for _ in range(8)])
    rate, limit = block_flops(model.config, PREFIX, GRID[0] * GRID[1]) / step_s, 8 * 2 * SIDE**3 / matmul_s
    detail = f"{1000 * step_s / LAYERS:.1f} ms a block: {rate / 1e12:.3g} against {limit / 1e12:.3g} TFLOP/s"
    return Figure(f"Denoise step / plain matmul, {label}", rate / limit, detail, at_least=TARGET)


def decode(model, label, rows):
    store = KvStore(model, rows * blocks_for(PREFIX))
    backends = Backends()
    choose_backends(model, store, rows, backends)
    store.state.normal_()
    batch = [Row([token] * PREFIX) for token in range(rows)]
    for row in batch:
        row.needs_logits = True
        store.reserve(row)

    def step():
        compute(model, store, [Span(row, PREFIX - 1, PREFIX) for row in batch])

    read, hooks = [store.state.nbytes, model.lm_head.weight.nbytes], []
    for layer in model.model.layers:
        stacks = sum(weight.nbytes for weight in layer.mlp.experts.parameters())
        read.append(sum(weight.nbytes for weight in layer.parameters()) - stacks)
        each = stacks // layer.mlp.experts.count
        hooks.append(
            layer.mlp.experts.register_forward_pre_hook(lambda _, x, n=each: read.append(n * len(x[1].unique())))
        )
    graphs, store.graphs = store.graphs, None  # a replay calls no hook
    step()
    store.graphs = graphs
    for hook in hooks:
        hook.remove()
    source, target = torch.zeros(2, 16 * SIDE**2, dtype=torch.uint8, device=DEVICE)
    step_s, copy_s = seconds(step, lambda: [target.copy_(source) for _ in range(8)])
    rate, limit = sum(read) / step_s, 8 * 2 * source.nbytes / copy_s
    detail = f"{1000 * step_s / LAYERS:.2f} ms a block: {rate / 1e9:.0f} against {limit / 1e9:.0f} GB/s"
    detail += f", with {backends.running['attention']} attention and {'a' if graphs else 'no'} graph"
    return Figure(f"Decode step of {rows} rows / memory bandwidth, {label}", rate / limit, detail, at_least=TARGET)


def measure():
    print(f"| On {torch.cuda.get_device_name(DEVICE) if ON_GPU else 'the CPU'} | | | | |")
    use(torch.device(DEVICE.type, 0))
    model = random_model()
    for label in ("eager", "compiled"):
        if label == "compiled":
            model.compile_blocks(Backends())
        with torch.inference_mode():
            yield from [denoise(model, label), decode(model, label, 2), decode(model, label, 32)]
