"""Which family a checkpoint belongs to."""

import importlib.metadata
import json
from dataclasses import replace

import pytest

from baton.config import families
from baton.config.builtin_families import CAUSAL_LM, STOCK
from baton.config.checkpoint import Checkpoint
from tests.support.cases import raises

OWN = replace(CAUSAL_LM, name="own", architectures=("OwnForCausalLM",))
RIVAL = replace(OWN, name="rival")


@pytest.fixture
def install(monkeypatch):
    def with_entry_points(*values):
        entries = [importlib.metadata.EntryPoint("more", value, families.ENTRY_POINTS) for value in values]
        entries += importlib.metadata.entry_points(group=families.ENTRY_POINTS)
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: entries)
        families.installed_families.cache_clear()

    yield with_entry_points
    families.installed_families.cache_clear()


def checkpoint_of(folder, architecture):
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    return Checkpoint(str(folder))


def test_an_exact_name_beats_a_pattern_and_a_broken_package_costs_only_itself(install, tmp_path):
    install("no_such_module:FAMILY", "json:loads", f"{__name__}:OWN")
    assert families.detect_family(checkpoint_of(tmp_path, "OwnForCausalLM")).name == "own"
    assert families.detect_family(checkpoint_of(tmp_path, "LlamaForCausalLM")) is CAUSAL_LM
    assert families.detect_family(checkpoint_of(tmp_path, "OtherPipeline")) is STOCK


def test_two_families_for_one_architecture_are_an_error(install, tmp_path):
    install(f"{__name__}:OWN", f"{__name__}:RIVAL")
    with raises("FAILED_PRECONDITION", "own and rival both serve"):
        families.detect_family(checkpoint_of(tmp_path, "OwnForCausalLM"))
