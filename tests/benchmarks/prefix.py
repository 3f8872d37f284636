"""The first token after a 2,000-token system prompt: computed, from RAM, and from disk after a restart."""

import os
import statistics
import tempfile
from pathlib import Path

from baton import Client
from tests.benchmarks.common import Row, serve_smol, words

SYSTEMS = [words(2000, seed) for seed in range(3)]


def first_token_s(served, question, cached):
    with Client(served.address) as client:
        client.generate("Hello", max_tokens=2)
        results = [client.generate(question, system=system, max_tokens=2) for system in SYSTEMS]
    assert all(result.usage.prompt_tokens > 2000 for result in results)
    assert all((result.usage.cached_tokens > 1980) == cached for result in results)
    return statistics.median(result.timings.first_token_s for result in results)


def row(source, computed_s, cached_s, target):
    detail = f"{computed_s * 1e3:.0f} ms against {cached_s * 1e3:.0f} ms"
    return Row(f"First token after 2,000 tokens, computed / from {source}", computed_s / cached_s, detail, target)


def measure():
    with serve_smol() as served:
        computed_s = first_token_s(served, "Which word comes first?", cached=False)
        yield row("RAM", computed_s, first_token_s(served, "Name the last of those words.", cached=True), 10)
    with tempfile.TemporaryDirectory() as folder:
        with serve_smol("--cache-type", "disk", "--cache-dir", folder) as served:
            computed_s = first_token_s(served, "Which word comes first?", cached=False)
        for path in Path(folder).iterdir():  # out of the page cache, as after a reboot
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with serve_smol("--cache-type", "disk", "--cache-dir", folder) as served:
            yield row("disk", computed_s, first_token_s(served, "Name the last of those words.", cached=True), 5)
