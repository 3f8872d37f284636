"""The training loop that every phase shares: Muon on matrices, AdamW on the rest, and checkpoints to resume from."""

import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Losses = dict[str, Tensor]


def _orthogonalize(update: Tensor) -> Tensor:
    """Five Newton-Schulz steps on [..., m, n], run on the small Gram matrix.

    `torch.optim.Muon` does this in bfloat16, which many CPUs emulate slowly.
    """
    if update.shape[-2] > update.shape[-1]:
        return _orthogonalize(update.mT).mT
    update = update / (update.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    gram = update @ update.mT
    identity = torch.eye(gram.shape[-1])
    transform = step = 3.4445 * identity - 4.7750 * gram + 2.0315 * gram @ gram
    for _ in range(4):
        gram = step @ gram @ step
        step = 3.4445 * identity - 4.7750 * gram + 2.0315 * gram @ gram
        transform = step @ transform
    return transform @ update


def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    if weight.grad is None:
        return
    update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
    matrices = update.flatten(1) if update.ndim > 3 else update  # a kernel is one matrix; 3D is a stack of experts
    scale = 0.2 * max(matrices.shape[-2:]) ** 0.5  # gives the update AdamW's size
    weight.mul_(1 - 0.1 * rate).add_(_orthogonalize(matrices).reshape(weight.shape), alpha=-rate * scale)


def train(model: nn.Module, losses: Callable[[random.Random], Losses], steps: int, rate: float, file: Path) -> None:
    """Minimises the sum of `losses`. It goes on from `file` if that exists; a finished phase just loads."""
    torch.set_flush_denormal(True)  # sharp softmaxes make denormal numbers, which slow a step by half
    weights = dict(model.named_parameters())
    done = 0
    if file.exists():
        saved = load_file(file)
        done = int(saved.pop("step"))
        for name, weight in weights.items():
            weight.data.copy_(saved[name])
    momenta = {
        weight: torch.zeros_like(weight)
        for name, weight in weights.items()
        if weight.ndim > 1
        and min(weight.shape[:2]) > 3
        and not name.endswith(("wte.weight", "lm_head.weight", "wg.weight"))
    }
    adam = torch.optim.AdamW(
        [w for w in weights.values() if w not in momenta], betas=(0.9, 0.99), weight_decay=0, fused=True
    )
    totals: dict[str, float] = {}
    started = time.monotonic()
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step)
        parts = losses(random.Random(f"{file.name} {step}"))
        model.zero_grad()
        torch.stack(list(parts.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step_rate = rate * min((step - done) / 60, 1.0, (steps + 1 - step) / (0.6 * steps))
        adam.param_groups[0]["lr"] = step_rate
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                _muon_step(weight, momentum, step_rate)
        for name, value in parts.items():
            totals[name] = totals.get(name, 0.0) + value.item() / 100
        if step % 100 == 0 or step == steps:
            report = "  ".join(f"{name} {value:.5f}" for name, value in totals.items())
            print(f"{file.stem} {step}/{steps}  {time.monotonic() - started:.0f} s  {report}", flush=True)
            totals.clear()
            state = {name: weight.data.contiguous() for name, weight in weights.items()}
            save_file(state | {"step": torch.tensor(step)}, file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
