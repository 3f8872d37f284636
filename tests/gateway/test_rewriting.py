import asyncio

import pytest

from baton.client.requests import build_request
from baton.config.checkpoint import MINIATURE
from baton.config.settings import GatewaySettings, Stack
from baton.launch.placement import local_workers
from baton.v1 import gateway_pb2 as pb
from baton_gateway.planning import rewriting
from baton_gateway.planning.request import check_request
from baton_gateway.planning.served_model import ServedModel
from tests.support.cases import raises
from tests.support.causal_lms import GPT2, SMOL

AR = {"id": "ar", "kind": "ar", "inputs": ["writer"], "bridge": "text2prompt"}
DIT = {"id": "dit", "kind": "dit", "inputs": ["ar"], "bridge": "ar2diffusion", "final_output": "image"}


def entry(model, *rest, **keys):
    stages = [{"id": "writer", "kind": "ar", "model": model} | keys, *(rest or (AR, DIT))]
    return {"pipeline": {"name": "mine", "stages": stages}}


async def served(model, **keys):
    """In front of the miniature. Nothing calls the addresses."""
    addresses = {stage: {"addresses": ["127.0.0.1:1"]} for stage in ("writer", "ar", "dit")}
    settings = GatewaySettings(version=1, models={"m": entry(model, **keys) | {"stages": addresses}})
    return ServedModel("m", settings, *settings.models["m"].open())


@pytest.fixture(scope="module")
def chatting():
    return asyncio.run(served(SMOL))


def divided(model, prompt="a cat", **options):
    return rewriting.split_request(build_request(prompt, options), model.writer, model)


def test_each_option_goes_to_the_model_that_it_is_for(chatting):
    writing, drawing = divided(chatting, temperature=0.5, stop=["."], steps=3, negative_prompt="fog", priority=2)
    assert (writing.temperature, writing.stop, writing.priority, "description" in writing.system) == (
        0.5,
        ["."],
        2,
        True,
    )
    assert (drawing.steps, drawing.negative_prompt, drawing.mode, drawing.seed) == (
        3,
        "fog",
        pb.MODE_DIRECT,
        writing.seed,
    )
    assert check_request(drawing, chatting.pipeline).sampling == {}
    assert divided(chatting, system="Be brief.")[0].system == "Be brief."


def test_pictures_and_what_goes_with_them_pass_the_writer_by(chatting):
    editing = {"mask": b"m", "strength": 0.5, "keep_unmasked": False, "options": {"eta": 1}}
    editing |= {"control": {"depth": b"d"}, "control_scale": 2, "seed": 1}
    expected = build_request("a", {"images": [b"i"], "mode": "direct", **editing})
    turn = {"role": "user", "content": "a cat"}
    for prompt, own in (("a cat", {"images": [b"i"]}), ("", {"messages": [turn | {"images": [b"i"]}]})):
        writing, drawing = divided(chatting, prompt, **own, **editing)
        assert drawing == expected
        assert not check_request(writing, chatting.writer.pipeline).files


def test_a_request_with_only_a_picture_is_not_rewritten():
    requests = [("", {"images": [b"i"]}), ("", {"images": [b"i"], "mode": "recaption"}), ("a", {"images": [b"i"]})]
    assert [rewriting.is_direct(build_request(*request)) for request in requests] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "text", "drawn"),
    [
        ({}, " A tabby.\n", "A tabby."),
        ({}, "<think>hm</think>\nA tabby.", "A tabby."),
        ({}, "<think>hm, and", "a cat"),
        ({"add_special_tokens": False}, " on a mat", "a cat on a mat"),
    ],
)
def test_what_is_drawn(chatting, options, text, drawn):
    writing, drawing = divided(chatting, **options)
    notices = rewriting.set_prompt(drawing, writing, text, chatting.writer)
    assert (drawing.prompt, len(notices)) == (drawn, drawn == "a cat")


@pytest.mark.parametrize("options", [{"mode": "think"}, {"data_parallel_rank": 1}, {"prompt_token_ids": [1]}], ids=str)
def test_what_cannot_be_rewritten_is_refused_first(chatting, options):
    with raises("INVALID_ARGUMENT", field=next(iter(options))):
        divided(chatting, "" if "prompt_token_ids" in options else "a", **options)


def test_a_system_prompt_that_the_writer_cannot_take_stops_start_up():
    rewriting.check_writer(asyncio.run(served(GPT2)).writer)
    with raises("FAILED_PRECONDITION", "stage 'writer'.*no chat template"):
        rewriting.check_writer(asyncio.run(served(GPT2, system="Be brief.")).writer)


def test_a_dit_after_the_writer_reads_the_prompt_itself_and_only_it_gets_the_adapters():
    dit = DIT | {"inputs": ["writer"], "bridge": "text2prompt"}
    stack = Stack(version=1, models={"m": entry(SMOL, dit) | {"adapters": {"ink": "ink"}}})
    seen = [(worker.model, worker.own_prefix, worker.adapters) for _, _, worker in local_workers(stack)]
    assert seen == [(SMOL, False, {}), (None, True, {"ink": "ink"})]


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (entry(None), "needs a model"),
        (entry(str(MINIATURE)), "is no language model"),
        (entry(SMOL, AR, DIT | {"system": "a"}), "system is for a first stage"),
        (entry(SMOL, AR, DIT | {"bridge": "tokens2diffusion"}), r"runs ar then dit \(bridge ar2diffusion\)"),
    ],
)
def test_a_bad_pipeline_is_named(model, problem):
    with pytest.raises(Exception, match=problem):
        Stack(version=1, models={"m": model}).models["m"].open()
