"""The pipelines of `pipelines`, served with `--compile`, against diffusers with its own compiled blocks.

Each comparison's first round is not timed, and diffusers compiles in it.
"""

from tests.benchmarks.pipelines import GUIDANCE, compare, saved_and_served


def measure():
    for name in GUIDANCE:
        pipeline, serving = saved_and_served(name, "--compile")
        varies = name == "qwen_image"  # its texts differ in length, and FLUX.1 pads each to 512 tokens
        pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=varies)
        with serving as served:
            served.wait_for_record("ready", seconds=1200)
            yield from compare(name, pipeline, served.address, "diffusers, both compiled", {})
