"""Requests while adapters, keys and models change. Each picture must be diffusers' for one whole version."""

import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, count, product
from pathlib import Path

from baton import BatonError, Client
from tests.chaos import Finding
from tests.support.cases import psnr
from tests.support.mounts import Mount
from tests.support.pipelines import draw, save_lora
from tests.support.processes import running, wait_for

_REQUESTS, _CHANGES, _CALLERS = 500, 20, 4
_DEFAULTS = [{"steps": 2, "guidance": 2.0}, {"steps": 3, "guidance": 4.0}]
_PICTURE = {"seed": 1, "size": "64x64"}


class Files:
    """What an operator edits. Each change flips one thing between two states, and waits until it shows."""

    def __init__(self, folder):
        self.folder, self.flips = folder, Counter()
        # Each version of the adapter changes the text encoder and the denoiser, which two workers hold.
        self.pipelines = [save_lora("flux", folder / f"version-{seed}", seed) for seed in range(2)]
        self.mount = Mount(folder / "mounted", self._content())
        (folder / "adapters").mkdir()
        (folder / "adapters/ink.safetensors").write_bytes(self._adapter())

    def state(self, thing):
        return self.flips[thing] % 2

    def _adapter(self):
        return (self.folder / f"version-{self.state('adapter')}/lora/pytorch_lora_weights.safetensors").read_bytes()

    def _content(self):
        model = str(self.folder / f"version-{self.state('folder')}/base")  # the same weights in two places
        stages = {"encoder": {"dtype": "float32"}, "dit": {"dtype": "float32", "replicas": 1 + self.state("replicas")}}
        painter = {"model": model, "adapter_dir": str(self.folder / "adapters"), "stages": stages}
        models = {"painter": painter | {"defaults": _DEFAULTS[self.state("defaults")]}}
        models |= {"text": {"pipeline": "hunyuan_image3_ar"}} if self.state("models") else {}
        keys = {"app": {"key": "steady"}, "guest": {"key": f"guest-{self.flips['keys']}"}}
        files = {"stack.yaml": {"models": models}, "keys.yaml": {"keys": keys}}
        return {name: json.dumps({"version": 1} | content) for name, content in files.items()}

    def change(self, thing, served, client):
        before, swaps = client.models()[0].adapter_weights, len(served.records("model changed"))
        self.flips[thing] += 1
        if thing == "adapter":
            path = self.folder / "adapters/ink.safetensors"
            if self.state(thing):
                path.write_bytes(self._adapter())
            else:
                (self.folder / "new").write_bytes(self._adapter())
                os.rename(self.folder / "new", path)
            return wait_for(lambda: client.models()[0].adapter_weights.get("ink") not in (None, before.get("ink")))
        self.mount.swap(self._content())
        if thing == "keys":
            return wait_for(lambda: accepts(served, f"guest-{self.flips['keys']}"))
        if thing == "models":
            return wait_for(lambda: [model.ready for model in client.models()] == [True] * (1 + self.state(thing)))
        return wait_for(lambda: len(served.records("model changed")) > swaps)


def accepts(served, key):
    with Client(served.address, api_key=key) as client:
        try:
            return client.models()
        except BatonError:
            return False


def measure():
    with tempfile.TemporaryDirectory() as name:
        files = Files(Path(name))
        versions = [draw(own, "a cat", **_PICTURE, **given) for own, given in product(files.pipelines, _DEFAULTS)]
        flags = f"--config={name}/mounted/stack.yaml", f"--api-keys={name}/mounted/keys.yaml"
        with running("serve", *flags) as served, Client(served.address, api_key="steady") as client:
            wait_for(lambda: "ink" in client.models()[0].adapters)
            outcomes, seconds = under_changes(files, served, client)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BatonError)]
    scores = [[psnr(own, version) for version in versions] for own in outcomes if own not in errors]
    seen = {score.index(max(score)) for score in scores}
    apart = max(psnr(one, other) for one, other in combinations(versions, 2))
    title = f"Requests lost, of {len(outcomes)} across {_CHANGES} changes of adapters, keys and models"
    yield Finding(title, ", ".join([str(len(errors)), *set(map(str, errors))]), "0", not errors)
    worst = min(map(max, scores))
    figure = f"{worst:.0f} dB; {len(seen)} versions were drawn, which are at most {apart:.0f} dB from each other"
    yield Finding("The worst picture against its nearest whole version", figure, "≥ 50", worst >= 50 > apart)
    yield Finding("The longest that an adapter or a key took to apply", f"{seconds:.1f} s", "≤ 5 s", seconds <= 5)


def under_changes(files, served, client):
    """Returns each request's picture or error, and the seconds of the slowest change that needs no new worker."""
    outcomes, numbers, changing = [], count(), [True]

    def caller():
        while next(numbers) < _REQUESTS or changing:
            try:
                outcomes.append(client.generate("a cat", adapters="ink", timeout=120, **_PICTURE).images[0].to_pil())
            except BatonError as error:
                outcomes.append(error)

    things = ["adapter", "keys", "defaults", "adapter", "replicas", "adapter", "models", "keys", "adapter", "folder"]
    slowest = 0
    with ThreadPoolExecutor(_CALLERS) as pool:
        callers = [pool.submit(caller) for _ in range(_CALLERS)]
        try:
            for thing in things * (_CHANGES // len(things)):
                started = time.monotonic()
                files.change(thing, served, client)
                if thing in ("adapter", "keys"):
                    slowest = max(slowest, time.monotonic() - started)
                wanted = len(outcomes) + _REQUESTS // _CHANGES
                wait_for(lambda wanted=wanted: len(outcomes) >= wanted)
        finally:
            changing.clear()
        for future in callers:
            future.result()
    return outcomes, slowest
