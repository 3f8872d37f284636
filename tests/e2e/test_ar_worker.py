"""The AR worker under load, and its disk cache across deaths."""

import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file

from baton import AsyncClient, Client
from tests.support.cases import CHECKPOINT, ROOT, checkpoint_copy
from tests.support.in_process import InProcess
from tests.support.processes import running, wait_for

TEXT = ("--pipeline", "hunyuan_image3_ar", "--dtype", "float32")
STORED = {"prompt": "a cat in the snow " * 3, "cache_salt": "雪", "temperature": 0, "max_tokens": 4}


@pytest.mark.slow
def test_requests_are_preempted_and_overtaken_and_give_their_own_tokens(endless):
    requests = [{"prompt": f"cat {seed}", "seed": seed, "max_tokens": 150, "temperature": 100} for seed in range(6)]
    limits = ("--kv-size", "40KiB", "--max-batch", 4, "--no-cache", "--log-level", "debug")  # 320 tokens
    ended = []

    async def main(address):
        async with AsyncClient(address) as client:

            async def one(request, priority=0):
                ended.append(await client.generate(**request, priority=priority))
                return ended[-1]

            return await asyncio.gather(*map(one, requests[:-1]), one(requests[-1], priority=10))

    with running("serve", endless, *TEXT, *limits) as served:
        results = asyncio.run(main(served.address))
        assert served.records("job pre-empted")
    alone = InProcess(endless, "hunyuan_image3_ar")
    assert [result.token_ids for result in results] == [alone.write(alone.work(**r)).token_ids for r in requests]
    assert ended[0] is results[-1]
    assert not any(result.usage.cached_tokens for result in results)


def test_the_disk_cache_of_version_1_opens_and_new_entries_survive_a_kill(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/prompt-cache-v1", tmp_path / "cache")
    flags = ("--cache-type", "disk", "--cache-dir", folder, "--cache-size", "1MiB")
    alone, new = InProcess(CHECKPOINT, "hunyuan_image3_ar"), STORED | {"cache_salt": "new"}
    expected = alone.write(alone.work(**STORED)).token_ids
    stored = len(list(folder.glob("*.safetensors")))
    with running("serve", CHECKPOINT, *TEXT, *flags) as served, Client(served.address) as client:
        old, first = client.generate(**STORED), client.generate(**new)
        wait_for(lambda: len(list(folder.glob("*.safetensors"))) == 2 * stored)
        served.child("worker ar").kill()

    tuned = checkpoint_copy(tmp_path / "tuned")
    for shard in tuned.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if "model.wte.weight" in tensors:
            tensors["model.wte.weight"][300, 9] += 1
        save_file(tensors, shard)
    models = {"same": (CHECKPOINT, "float32"), "tuned": (tuned, "float32"), "half": (CHECKPOINT, "bfloat16")}
    (tmp_path / "stack.yaml").write_text(
        "version: 1\nmodels:\n"
        + "".join(
            f"  {alias}: {{model: {model}, pipeline: hunyuan_image3_ar, stages: {{ar: {{dtype: {dtype}}}}}}}\n"
            for alias, (model, dtype) in models.items()
        )
    )
    with running("serve", "--config", tmp_path / "stack.yaml", *flags) as served, Client(served.address) as client:
        same, *others = (client.generate(**new, model=alias) for alias in models)
    whole = old.usage.prompt_tokens - 1
    assert [result.usage.cached_tokens for result in (old, first, same, *others)] == [whole, 0, whole, 0, 0]
    assert old.token_ids == first.token_ids == same.token_ids == expected
