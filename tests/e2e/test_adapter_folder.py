"""A folder of adapters that changes under real processes."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from baton import BatonError, Client
from tests.support.adapters import HUNYUAN_LAYERS, linear_layers, with_adapter
from tests.support.cases import assert_close
from tests.support.in_process import InProcess
from tests.support.pipelines import save_lora
from tests.support.processes import running, wait_for

DRAW = {"size": "64x64", "seed": 1, "steps": 2, "guidance": 1, "outputs": ["latents"]}
WRITE = {"mode": "recaption", "temperature": 0, "max_tokens": 8, "size": "256x256", "seed": 1, "steps": 2}
NAME = "Ink & wash [v2] 水墨"


def latents_of(result):
    return torch.from_numpy(result.outputs["latents"].copy())[0]


def listed(client):
    return client.models()[0].adapter_weights


def put(path, data):
    (partial := path.with_name(".partial")).write_bytes(data)
    partial.rename(path)


@pytest.mark.slow
def test_files_come_change_and_go_while_both_stages_serve(tmp_path):
    save_lora("flux", tmp_path)
    old = load_file(tmp_path / "lora/pytorch_lora_weights.safetensors")
    versions = {"old": old, "new": {key: -own if "lora_B" in key else own for key, own in old.items()}}
    for name, tensors in versions.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
    alone = InProcess(tmp_path / "base", adapters={name: str(tmp_path / f"{name}.safetensors") for name in versions})
    expected = {name: alone.denoise(alone.dit_job(alone.work("a", **DRAW), scales={name: 1.0})) for name in versions}
    assert (expected["old"] - expected["new"]).abs().max() > 0.01

    (folder := tmp_path / "adapters").mkdir()
    (folder / "broken.safetensors").write_bytes(save(old)[:-9])
    path = folder / f"{NAME}.SafeTensors"
    with running("serve", tmp_path / "base", "--dtype=float32", f"--adapter-dir={folder}") as served:
        client = Client(served.address)

        def version():
            latents = latents_of(client.generate("a", adapters=NAME, **DRAW))
            [name] = [name for name, own in expected.items() if torch.allclose(latents, own, atol=1e-3)]
            return name

        with pytest.raises(BatonError, match="unknown adapter"):
            version()
        with pytest.raises(BatonError, match=r"cannot be used: broken\.safetensors is truncated"):
            client.generate("a", adapters="broken", **DRAW)
        put(path, save(old))
        assert list(wait_for(lambda: listed(client))) == [NAME]
        assert version() == "old"

        path.write_bytes(save(versions["new"])[:5000])
        wait_for(lambda: sum(own["adapter"] == NAME for own in served.records("an adapter's file cannot be used")) == 2)
        assert version() == "old"
        assert NAME in listed(client)

        def until_new(_):
            seen = [version()]
            while seen[-1] == "old":
                seen.append(version())
                time.sleep(0.05)

        with ThreadPoolExecutor(3) as pool:  # each request is served, and wholly by one version
            changing = pool.map(until_new, range(3))
            path.write_bytes(save(versions["new"]))
            list(changing)

        path.unlink()
        wait_for(lambda: not listed(client))
        with pytest.raises(BatonError, match="unknown adapter"):
            version()
        assert len(served.records("an adapter's file cannot be used")) == 4  # two files, once in each worker


@pytest.mark.slow
def test_two_ranks_swap_a_config_maps_adapters_within_a_budget_for_one(endless, tmp_path):
    for seed, name in enumerate("abc"):
        with_adapter(linear_layers(endless), tmp_path / name, seed, target_modules=HUNYUAN_LAYERS)
    alone = InProcess(endless, adapters={name: str(tmp_path / name) for name in "abc"})
    expected = {name: alone.denoise(alone.dit_job(alone.work("a", **WRITE), scales={name: 1.0})) for name in "abc"}
    size = sum(own.nbytes for own in load_file(tmp_path / "a/adapter_model.safetensors").values())

    def publish(stamp, **sources):
        for name, source in sources.items():
            shutil.copytree(tmp_path / source, folder / stamp / name)
        (folder / "..data_tmp").symlink_to(stamp)
        os.replace(folder / "..data_tmp", folder / "..data")

    (folder := tmp_path / "volume").mkdir()
    publish("..1", ink="a", oil="b")
    for name in ("ink", "oil"):
        (folder / name).symlink_to(f"..data/{name}")
    flags = ["--tensor-parallel=2", "--dtype=float32", f"--adapter-dir={folder}", f"--adapter-memory={size * 3 // 2}"]
    with running("serve", endless, *flags) as served, Client(served.address) as client:

        def draw(adapters):
            return latents_of(client.generate("a", adapters=adapters, outputs=["latents"], **WRITE))

        with ThreadPoolExecutor(4) as pool:
            for latents, source in zip(pool.map(draw, ["ink", "oil"] * 2), "abab", strict=True):
                assert_close(latents, expected[source])
        with pytest.raises(BatonError, match=r"together they take .* adapter_memory"):
            draw(["ink", "oil"])

        draw("oil")
        before = listed(client)["ink"]
        publish("..2", ink="c", oil="b")
        shutil.rmtree(folder / "..1")
        assert_close(draw("ink"), expected["c"])  # its old version was evicted, so it is planned again
        wait_for(lambda: not set(listed(client)["ink"].split("+")) & set(before.split("+")))
        assert_close(draw("oil"), expected["b"])
