"""A worker's folder, pool and library, with files of a few bytes and layers that only keep count."""

import asyncio
import os
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save
from structlog.testing import capture_logs

from baton.errors import BatonError
from baton.v1.stage_pb2 import AdapterQuery, InfoResponse, RunRequest
from baton_services.adapters.folder import Folder
from baton_services.adapters.library import Library
from baton_services.adapters.pool import Pool
from baton_services.weights.lora_layers import HostAdapter
from tests.support.cases import raises

KIB = 1024


class Worker:
    def __init__(self, path, budget, taken=()):
        self.path, self.folder, self.budget = path, Folder(str(path), taken), budget * KIB
        self.device, self.reads, self.after_read, self.is_full = {}, 0, lambda: None, False
        model = SimpleNamespace(adapters={}, adapter_layers=self)
        self.library = Library(model, self.folder, self.budget, self.between_steps)

    def read(self, source):
        self.reads += 1
        version, size = load_file(source)["facts"].tolist()
        self.after_read()
        return HostAdapter(str(version), [], size * KIB)

    def swap(self, leaving, key, adapter):
        for gone in leaving:
            del self.device[gone]
        if self.is_full:
            raise MemoryError
        assert key not in self.device
        self.device[key] = adapter
        assert sum(own.size for own in self.device.values()) <= self.budget

    async def between_steps(self, chore):
        await asyncio.sleep(0)
        chore()

    def write(self, name, version, size=1):
        (path := self.path / f"{name}.safetensors").write_bytes(save({"facts": torch.tensor([version, size])}))
        os.utime(path, ns=(version, version))  # the file system's clock may not have ticked

    def settle(self):
        self.folder.scan()
        self.folder.scan()

    def listed(self):
        self.library.describe(info := InfoResponse())
        return set(info.adapter_folder.marks)

    async def versions(self, name):
        return list((await self.library.answer(AdapterQuery(names=[name]))).adapters[name].hashes)

    async def use(self, **versions):
        async with self.library.holding(plan := plan_for(versions)):
            return [self.device[key].version for key in self.library.select(plan).scales]


def plan_for(versions, caller=""):
    return RunRequest(adapters=dict.fromkeys(versions, 1), adapter_versions=versions, caller=caller)


@pytest.mark.parametrize("seed", range(12))
def test_requests_keep_their_versions_within_the_budget_whatever_happens_to_the_files(tmp_path, seed):
    rng, worker, served = random.Random(seed), Worker(tmp_path, 6), []
    names = list("abcdefg")

    async def request(chosen):
        while True:
            try:
                versions = {name: (await worker.versions(name))[0] for name in chosen}
                await asyncio.sleep(rng.random() / 500)
                async with worker.library.holding(plan := plan_for(versions, rng.choice("xy"))):
                    for _ in range(rng.randrange(1, 5)):
                        held = [worker.device[key].version for key in worker.library.select(plan).scales]
                        assert sorted(held) == sorted(versions.values())
                        await asyncio.sleep(rng.random() / 500)
                return served.append(versions)
            except BatonError as error:
                assert error.code.name == "ABORTED"
                await asyncio.sleep(0.001)

    async def main():
        for number, name in enumerate(names):
            worker.write(name, number, rng.randint(1, 3))
        worker.settle()
        tasks = []
        for number in range(10, 130):
            tasks.append(asyncio.create_task(request(rng.sample(names, rng.randint(1, 2)))))
            if rng.random() < 0.15:
                rng.choice(tasks[-5:]).cancel()
            if rng.random() < 0.2:
                worker.write(rng.choice(names), number, rng.randint(1, 3))
            if rng.random() < 0.3:
                worker.folder.scan()
            await asyncio.sleep(rng.random() / 1000)
        worker.settle()
        await asyncio.wait_for(asyncio.wait(tasks), 60)
        assert len(served) == len([task.result() for task in tasks if not task.cancelled()]) > 80
        worker.write("whole", 1000, 6)  # so no pin is left
        worker.settle()
        assert await asyncio.wait_for(worker.use(whole="1000"), 60) == ["1000"]
        assert list(worker.device) == list(worker.library.pool.resident) == ["whole/1000"]

    asyncio.run(main())


def test_callers_take_turns_and_nobody_passes_a_request_that_waits():
    async def main():
        pool, order, go = Pool(1), [], asyncio.Event()

        async def request(key, caller):
            async with pool.pin({key: 1}, caller):
                order.append(key + caller)
                await go.wait()

        tasks = [asyncio.create_task(request(*own)) for own in ("ax", "bx", "cx", "dx", "ay")]
        await asyncio.sleep(0)
        assert order == ["ax"]
        go.set()
        await asyncio.gather(*tasks)
        assert order == ["ax", "bx", "ay", "cx", "dx"]

    asyncio.run(main())


def test_only_what_is_used_is_read_and_the_least_recently_used_leaves(tmp_path):
    worker = Worker(tmp_path, 2)
    for number in range(300):
        worker.write(f"n{number}", number)
    worker.settle()
    assert (len(worker.listed()), worker.reads) == (300, 0)

    async def main():
        for number in (0, 1, 0, 2, 0):
            await worker.use(**{f"n{number}": str(number)})
        assert (set(worker.device), worker.reads) == ({"n0/0", "n2/2"}, 3)
        with raises("INVALID_ARGUMENT", "together they take 3,072 bytes"):
            await worker.use(n0="0", n1="1", n2="2")
        worker.write("large", 1, 3)
        worker.settle()
        with raises("INVALID_ARGUMENT", "would take 3,072 bytes, and the worker's adapter_memory is 2,048"):
            await worker.versions("large")
        worker.is_full = True
        with pytest.raises(MemoryError):
            await worker.use(n9="9")
        worker.is_full = False
        assert await worker.use(n9="9") == ["9"]

    asyncio.run(main())


def test_a_version_outlives_its_file_and_has_cache_keys_of_its_own(tmp_path):
    worker = Worker(tmp_path, 4)

    async def main():
        worker.write("ink", 1)
        worker.folder.scan()
        with raises("ABORTED"):  # it may still be being written
            await worker.versions("ink")
        worker.folder.scan()
        assert await worker.versions("ink") == ["1"]
        worker.write("ink", 2)
        worker.settle()
        assert await worker.versions("ink") == ["2", "1"]
        (tmp_path / "ink.safetensors").unlink()
        worker.settle()
        with raises("INVALID_ARGUMENT", "unknown adapter"):
            await worker.versions("ink")
        assert (await worker.use(ink="1"), worker.listed()) == (["1"], set())

    asyncio.run(main())
    one, other = (worker.library.select(plan_for({"ink": version})) for version in ("same-1", "same-2"))
    assert one.identity != other.identity
    assert one.scales != other.scales  # which the memo of a stock pipeline goes by


def test_a_file_that_is_overwritten_while_it_is_read_is_not_taken(tmp_path):
    worker = Worker(tmp_path, 4)
    worker.write("ink", 1)
    worker.settle()
    worker.after_read = lambda: worker.write("ink", 2)
    with raises("ABORTED"):
        asyncio.run(worker.versions("ink"))
    assert not worker.device


def test_names_that_clash_or_cannot_be_used_are_reported_once(tmp_path):
    worker = Worker(tmp_path, 4, taken={"given"})
    for name in ("given", "twice", "cafe\u0301 (v1.5)", "._hidden", os.fsdecode(b"\xff")):
        worker.write(name, 1)
    (tmp_path / "twice.SAFETENSORS").write_bytes(b"")
    (tmp_path / "broken.safetensors").symlink_to("nowhere")
    (tmp_path / "lost+found").mkdir()
    for name in ("preview.png", "old.PT", "empty.safetensors"):
        (tmp_path / name).touch()
    with capture_logs() as logs:
        for _ in range(10):
            worker.folder.scan()
    assert worker.listed() == {"caf\xe9 (v1.5)"}
    causes = ["--adapter gives the name 'given'", "have the same name", "is a pickle", "not UTF-8", "is truncated"]
    assert [sum(cause in log["problem"] for log in logs) for cause in causes] == [1] * len(logs)
    with raises("INVALID_ARGUMENT", r"used: twice\.SAFETENSORS and twice\.safetensors have the same name"):
        asyncio.run(worker.versions("twice"))


def test_a_folder_that_goes_away_keeps_its_listing_and_one_that_never_was_is_refused(tmp_path):
    with raises("NOT_FOUND", "adapter_dir"):
        Worker(tmp_path / "folder", 1)
    (tmp_path / "folder").mkdir()
    (worker := Worker(tmp_path / "folder", 1)).write("ink", 1)
    worker.settle()
    worker.path.rename(tmp_path / "away")
    with capture_logs() as logs:
        worker.settle()
    assert (worker.listed(), len(logs)) == ({"ink"}, 1)
