"""Mid-size random SDXL, FLUX.2 klein and Qwen-Image-Edit, served as stock pipelines, against diffusers in this process.

Every request has a new prompt. Each side encodes one new picture for a request, or for a batch of them.
"""

import statistics
import time
from itertools import count

import diffusers as d
import torch

from baton import Client, Progress
from tests.benchmarks.common import Row, concurrently, median_seconds
from tests.support import pipelines
from tests.support.cases import ROOT, psnr
from tests.support.processes import running
from tests.support.zoo import flux, parts, picture, qwen, unets

STEPS, MIXED_STEPS = 8, [10, 5, 9, 7, 11, 6, 8, 8]
HEADS = {"attention_head_dim": 64, "num_attention_heads": 8, "joint_attention_dim": 32}

d.utils.logging.set_verbosity_error()


def sdxl():
    sizes = {"block_out_channels": [96, 192], "layers_per_block": 1, "norm_num_groups": 32, "attention_head_dim": 3}
    own = unets.sdxl_parts()
    return d.StableDiffusionXLPipeline(
        **own | {"unet": d.UNet2DConditionModel.from_config(own["unet"].config, **sizes)}
    )


def klein():
    own = flux.klein().components
    sizes = HEADS | {"num_layers": 2, "num_single_layers": 4, "axes_dims_rope": [16] * 4, "joint_attention_dim": 96}
    transformer = d.Flux2Transformer2DModel.from_config(own["transformer"].config, **sizes)
    return d.Flux2KleinPipeline(**own | {"transformer": transformer}, is_distilled=True)


def qwen_edit():
    """It scales its input to a megapixel. An autoencoder with two more levels makes 256 tokens of that."""
    levels = {"dim_mult": [1, 1, 1, 1, 2, 2], "temperal_downsample": [False, False, False, True, True]}
    vae = d.AutoencoderKLQwenImage(base_dim=4, z_dim=4, num_res_blocks=1, **levels, **parts.SPREAD)
    transformer = pipelines.qwen_image(512, 6).transformer
    return d.QwenImageEditPipeline(**qwen.qwen_edit().components | {"vae": vae, "transformer": transformer})


# A maker, the side of its pictures, and options for every call.
MODELS = {
    "SDXL": (sdxl, 192, {}),
    "FLUX.2 klein": (klein, 256, {"max_sequence_length": 128}),
    "Qwen-Image-Edit": (qwen_edit, 512, {}),
}


def compare(name, pipeline, address):
    numbers, (_, side, options) = count(), MODELS[name]
    edits = "Edit" in name

    def request(steps):
        n = next(numbers)
        own = {"prompt": f"{n}: {'a cat ' * (n % 5 + 1)}", "seed": n, "steps": steps, "size": f"{side}x{side}"}
        return own | {"options": options} | ({"images": [picture("256x256", n)]} if edits else {})

    def mixed():
        requests = [request(steps) for steps in MIXED_STEPS]
        shared = {"images": requests[0]["images"]} if edits else {}
        return concurrently(address, [own | shared for own in requests], len(requests))

    def draw(own, copies=1):
        """The copies are equal requests, so diffusers encodes their prompt and their picture once."""
        keys = {"width": side, "height": side, "num_inference_steps": own["steps"], "num_images_per_prompt": copies}
        keys |= {"image": own["images"][0]} if edits else {}
        generator = torch.Generator().manual_seed(own["seed"])
        return pipeline(prompt=own["prompt"], generator=generator, **keys, **options).images[0]

    with Client(address) as client:
        first = request(STEPS)
        assert psnr(client.generate(**first).images[0].to_pil(), draw(first)) >= 50
        theirs_s, ours_s = median_seconds(
            lambda: draw(request(STEPS)), lambda: client.generate(**request(STEPS)), rounds=5
        )
        detail = f"{ours_s:.2f} s against {theirs_s:.2f} s"
        yield Row(f"{name}: speed of one request / diffusers", theirs_s / ours_s, detail, at_least=0.97)

        both_s = median_seconds(lambda: draw(request(STEPS), len(MIXED_STEPS)), mixed, rounds=1)
        theirs, ours = (sum(MIXED_STEPS) / seconds for seconds in both_s)
        detail = f"{ours:.1f} against {theirs:.1f} passes of one image a second"
        yield Row(f"{name}: 8 mixed requests / diffusers' batch of 8", ours / theirs, detail, at_least=0.9)

        [alone_s] = median_seconds(lambda: client.generate(**request(4)), rounds=3)
        beside_s = statistics.median(_beside(client, request(50), request(4)) for _ in range(3))
        detail = f"{beside_s:.2f} s against {alone_s:.2f} s"
        yield Row(f"{name}: 4 steps beside a request of 50 / alone", beside_s / alone_s, detail, at_most=3)


def _beside(client, long, short):
    events = client.stream(**long)
    next(event for event in events if isinstance(event, Progress))
    started = time.perf_counter()
    client.generate(**short)
    seconds = time.perf_counter() - started
    events.close()
    return seconds


def measure():
    for name, (make, _, _) in MODELS.items():
        torch.manual_seed(0)
        pipeline, folder = make(), ROOT / "build" / make.__name__
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        pipeline.save_pretrained(folder)
        pipeline.set_progress_bar_config(disable=True)
        with running("serve", folder, "--dtype=float32", "--device=cpu") as served:
            served.wait_for_record("ready", seconds=600)
            yield from compare(name, pipeline, served.address)
