"""A mid-size denoise step's useful FLOP/s against a plain matrix product's: the faster of torch's and packed oneDNN."""

import torch

from baton_services.backends.packing import Packed, keep_freed_memory
from baton_services.runtime.device import cpu_has_bfloat16
from baton_services.stages.dit.scheduler import Scheduler
from baton_services.transfer.tensors import dtype_name
from tests.benchmarks.common import MID_SIZE_PICTURE, Row, median_seconds, mid_size_folder
from tests.support.in_process import InProcess

SIDE, PRODUCTS = 2048, 16


def block_flops(config, prefix, image_tokens):
    """Matrix products and attention only, for two guidance rows."""
    width = config.hidden_size
    queries, keys = (
        heads * config.attention_head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    projections = width * 2 * (queries + keys)
    attention = 2 * queries * (prefix + 1 + image_tokens)
    experts = (config.moe_topk + config.num_shared_expert) * 3 * width * config.moe_intermediate_size
    blocks = config.num_hidden_layers * (projections + attention + experts + width * config.num_experts)
    return 2 * image_tokens * 2 * blocks


def useful_flops(config, prefix, image_tokens):
    """With the convolutions."""
    width, inner, channels = config.hidden_size, config.patch_embed_hidden_dim, config.vae.latent_channels
    way_in = 9 * (channels * inner + inner * width + width * width) + inner * width  # once for both rows
    way_out = 9 * (width * inner + inner * inner + inner * channels) + inner * width
    return block_flops(config, prefix, image_tokens) + 2 * image_tokens * (way_in + 2 * way_out)


@torch.inference_mode()
def efficiency(dtype):
    stack = InProcess(mid_size_folder(), "hunyuan_image3_dit", dtype)
    work = stack.work("a red teapot in a forest", size=MID_SIZE_PICTURE, steps=50, guidance=5, seed=0)
    job, scheduler = stack.dit_job(work), Scheduler(stack.runner, 1)
    scheduler.step([job], [])  # the prefix
    a, b, out = torch.randn(3, SIDE, SIDE).to(dtype)
    packed = Packed(b, None, shared=False)

    def repeat(product):
        for _ in range(PRODUCTS):
            product()

    step_s, *matmul_s = median_seconds(
        lambda: scheduler.step([job], []),
        lambda: repeat(lambda: torch.mm(a, b, out=out)),
        lambda: repeat(lambda: packed(a)),
        rounds=5,
    )
    step_rate = useful_flops(stack.dit.config, work.prompt_tokens, stack.dit.image_tokens(job.batch_key)) / step_s
    plain_rate, packed_rate = (PRODUCTS * 2 * SIDE**3 / seconds for seconds in matmul_s)
    matmul_rate = max(plain_rate, packed_rate)
    limits = f"{plain_rate / 1e9:.0f} for `torch.mm` and {packed_rate / 1e9:.0f} packed"
    detail = f"{step_s:.2f} s a step: {step_rate / 1e9:.0f} GFLOP/s against {limits}"
    target = 0.8 if dtype == torch.float32 else 0.7
    return Row(f"Denoise step / plain matmul, {dtype_name(dtype)}", step_rate / matmul_rate, detail, at_least=target)


def measure():
    keep_freed_memory()  # as a DiT worker does
    yield efficiency(torch.float32)
    if cpu_has_bfloat16():
        yield efficiency(torch.bfloat16)
