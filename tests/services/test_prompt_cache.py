import collections
import os
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from baton.config.settings import CacheSettings
from baton_services.kv.disk_cache import DiskCache
from baton_services.kv.folder import Folder
from baton_services.kv.ram_cache import ENTRY_BYTES, RamCache
from baton_services.runtime.memory import open_cache
from tests.support.cases import raises
from tests.support.processes import wait_for

SIZE = 100_000  # bytes: five to seven of the reference model's blocks


def state(number, tokens=16):
    return torch.full((3, 2, tokens, 2, 16), float(number))


def key(number):
    return bytes([number]) * 32


def files(folder):
    return sorted(folder.glob("*.safetensors"))


def on_disk(folder):
    return sum(max(status.st_size, 512 * status.st_blocks) for status in map(os.stat, [folder, *folder.iterdir()]))


@pytest.mark.parametrize("kind", ["ram", "disk", "two on one disk"])
@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=10, max_size=60))
def test_it_keeps_the_most_recently_used_within_its_size(tiny, kind, operations):
    with tempfile.TemporaryDirectory() as name:
        caches = [RamCache(tiny.ar, SIZE)] if kind == "ram" else [DiskCache(tiny.ar, SIZE, Path(name), "")]
        if kind == "two on one disk":
            caches.append(DiskCache(tiny.ar, SIZE, Path(name), ""))
        expected = collections.OrderedDict()
        for turn, (writes, number) in enumerate(operations):
            cache = caches[turn % len(caches)]
            if writes:
                cache.put(key(number), state(number))
                expected[number] = None
            else:
                found = cache.get(key(number))
                assert torch.equal(found, state(number)) if number in expected else found is None
            if number in expected:
                expected.move_to_end(number)
            if len(expected) > cache.capacity:
                expected.popitem(last=False)
            if kind != "ram":
                cache.close()
                assert on_disk(Path(name)) <= SIZE
        entry, fixed = (state(0).nbytes, 0) if kind == "ram" else (4 * 4096, 2 * 4096)  # a disk gives whole pages
        index = ENTRY_BYTES if kind == "ram" else 320
        assert cache.capacity * entry + fixed <= SIZE < (cache.capacity + 1) * (entry + index) + fixed


@pytest.fixture
def disk(tiny, tmp_path):
    """Opens the folder anew, once the last cache has written all it had."""
    opened = []

    def reopen(size=SIZE, identity=""):
        for cache in opened:
            cache.close()
        opened.append(DiskCache(tiny.ar, size, tmp_path / "cache", identity))
        opened[-1].close()
        return opened[-1]

    return reopen


def test_entries_outlive_the_cache_for_the_same_model_and_are_private(disk, tmp_path):
    disk().put(key(1), state(1, tokens=5).bfloat16())
    assert disk(identity="another model").get(key(1)) is None
    assert torch.equal(disk().get(key(1)), state(1, tokens=5).bfloat16())
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_smaller_size_holds_after_a_restart_and_spares_other_files(disk, tmp_path):
    cache = disk()
    (notes := tmp_path / "cache/model.safetensors").write_text("mine")
    for number in range(6):
        cache.put(key(number), state(number))
    cache = disk(size=SIZE // 2)
    assert [cache.get(key(number)) is not None for number in range(6)] == [False] * 4 + [True] * 2
    assert notes.read_text() == "mine"


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "one bit": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "noise": lambda path: path.write_bytes(bytes(range(256)) * 9),
    "no metadata": lambda path: save_file({"state": state(1)}, path),
    "another tensor": lambda path: save_file({"other": state(1)}, path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_written_again(disk, tmp_path, damage):
    disk().put(key(1), state(1))
    cache = disk()
    DAMAGES[damage](*files(tmp_path / "cache"))
    (tmp_path / "cache/ledger").write_bytes(b"\1" * 12)
    assert cache.get(key(1)) is None
    cache.put(key(1), state(1))
    assert torch.equal(disk().get(key(1)), state(1))


def test_a_file_under_another_name_is_a_miss(disk, tmp_path):
    cache = disk()
    for number in (1, 2):
        cache.put(key(number), state(number))
    cache = disk()
    shutil.copy(*files(tmp_path / "cache"))
    assert [cache.get(key(number)) is None for number in (1, 2)].count(True) == 1


def test_a_full_disk_or_a_deleted_folder_costs_only_a_miss(disk, tmp_path):
    cache, limits = disk(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        cache.put(key(1), state(1))
        cache.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.get(key(1)), os.listdir(tmp_path / "cache")) == (None, ["ledger"])
    shutil.rmtree(tmp_path / "cache")
    cache.put(key(1), state(1))
    assert torch.equal(disk().get(key(1)), state(1))


def test_a_stuck_disk_holds_up_no_caller_and_little_memory(disk, monkeypatch, tmp_path):
    cache, unstuck, write = disk(), threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *arguments: (unstuck.wait(), write(*arguments)))
    for number in range(100):
        cache.put(key(number), state(number))
    held = [cache.get(key(number)) for number in range(100)]
    unstuck.set()
    assert torch.equal(held[0], state(0))
    assert sum(entry.nbytes for entry in held if entry is not None) <= SIZE


def test_writers_that_race_and_are_killed_keep_the_size_and_leave_whole_files(tmp_path):
    save_file({"state": state(1)}, tmp_path / "sample")
    program = f"""import os, pathlib, sys; from baton_services.kv.folder import Folder
folder, content = Folder(pathlib.Path(sys.argv[1]), {SIZE}), open(sys.argv[2], "rb").read()
while True: folder.write(os.urandom(32).hex() + ".safetensors", content)"""
    folder, seen = tmp_path / "cache", set()
    for _ in range(6):
        writers = [subprocess.Popen([sys.executable, "-c", program, folder, tmp_path / "sample"]) for _ in range(2)]
        goal = len(seen) + 40
        wait_for(lambda goal=goal: seen.update(files(folder)) or len(seen) > goal)
        for writer in writers:
            writer.kill()
            assert writer.wait() == -9
        assert on_disk(folder) <= SIZE
        assert all(torch.equal(load_file(path)["state"], state(1)) for path in files(folder))


def test_settings_that_cannot_work_are_named(tiny, tmp_path):
    (tmp_path / "file").touch()
    with raises("FAILED_PRECONDITION", "cache_dir: .*file/cache"):
        open_cache(CacheSettings(cache_type="disk", cache_dir=str(tmp_path / "file/cache")), tiny.ar, "")
    with raises("FAILED_PRECONDITION", "cache_size: 2 bytes do not hold one block"):
        open_cache(CacheSettings(cache_size=2), tiny.ar, "")
