"""Which version a request runs with, when its workers' folders differ or change."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from baton.errors import BatonError
from baton.v1.gateway_pb2 import AdapterChoice
from baton.v1.stage_pb2 import AdapterFolder, InfoResponse, RunRequest, RunResponse
from baton_gateway.api import adapter_versions
from baton_gateway.api.adapter_versions import VersionChoice
from baton_gateway.planning.adapters import offered_adapters, scales_by_stage
from tests.support.cases import raises

LOST = BatonError(grpc.StatusCode.ABORTED, "the file has changed", "adapter_versions")


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    for name, seconds in (("_PAUSE_S", 0.001), ("_PATIENCE_S", 0.01), ("_KEPT_PATIENCE_S", 0.01)):
        monkeypatch.setattr(adapter_versions, name, seconds)


def with_folder(*names, **loaded):
    return InfoResponse(adapter_folder=AdapterFolder(marks=dict.fromkeys(names, "mark")), adapters=loaded)


def route_of(**answers):
    """Each stage's worker gives its answers in turn, and then repeats the last. A letter is a version."""

    def replica(stage, own):
        async def run(query, caller):
            yield RunResponse(adapter_answer={"adapters": {"ink": {"hashes": list(own.pop(0) if own[1:] else own[0])}}})

        return SimpleNamespace(stage=SimpleNamespace(id=stage), info=with_folder(), peer=SimpleNamespace(run=run))

    replicas = {stage: replica(stage, own) for stage, own in answers.items()}
    return SimpleNamespace(replicas=replicas, last=replicas["dit"])


def new_choice():
    planner = SimpleNamespace(adapter_query=lambda stage, names: RunRequest())
    return VersionChoice(planner, {"encoder": {"ink": 1}, "dit": {"ink": 1}})


def attempts(choice, route, lost="", sends=False):
    tried = []

    async def attempt(route, versions):
        tried.append(versions["ink"])
        if versions["ink"] in lost:
            raise LOST
        if sends:
            choice.keep(versions)

    asyncio.run(choice.run(None, attempt, route))
    return "".join(tried)


@pytest.mark.parametrize(
    ("encoder", "dit", "wanted"),
    [(["ba"], ["ba"], "b"), (["ba"], ["a"], "a"), (["a"], ["ba"], "a"), (["b"], ["a", "a", "ba"], "b")],
)
def test_all_the_stages_get_the_latest_version_that_all_have(encoder, dit, wanted):
    assert attempts(new_choice(), route_of(encoder=encoder, dit=dit)) == wanted


def test_workers_whose_files_stay_different_serve_neither_nor_an_older_one():
    with raises("ABORTED", "different files for adapter 'ink'", "adapters"):
        attempts(new_choice(), route_of(encoder=["ba"], dit=["ca"]))


def test_a_failover_keeps_the_version_or_else_plans_again():
    choice, changed = new_choice(), route_of(encoder=["b"], dit=["b"])
    assert attempts(choice, route_of(encoder=["a"], dit=["a"])) == "a"
    assert attempts(choice, changed) == "a"
    assert attempts(choice, changed, lost="a") == "ab"


def test_a_result_that_has_begun_is_never_finished_by_another_version():
    choice = new_choice()
    attempts(choice, route_of(encoder=["a"], dit=["a"]), sends=True)
    with raises("ABORTED", "made with the earlier version", "adapters"):
        attempts(choice, route_of(encoder=["b"], dit=["b"]), lost="a")
    with raises("ABORTED", "between two choices"):
        choice.keep({"ink": "b"})


def test_a_file_is_offered_once_every_worker_has_seen_it():
    workers = {
        "encoder": [with_folder("ink", "oil", given="1")],
        "dit": [with_folder("ink"), with_folder("ink", "oil")],
    }
    assert offered_adapters(workers) == {"ink": "mark", "given": "1"}


def test_a_name_is_composed_and_an_error_shows_only_a_few():
    workers = {"dit": [with_folder("caf\xe9", *map(str, range(2000)))]}
    assert scales_by_stage([AdapterChoice(name="cafe\u0301")], workers) == {"dit": {"caf\xe9": 1}}
    with raises("INVALID_ARGUMENT", r"has (\d+, ){9}\d+ and 1991 more$"):
        scales_by_stage([AdapterChoice(name="ink", scale=0)], workers)
