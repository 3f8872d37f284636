"""A model's defaults beside pictures and pipeline options."""

from types import SimpleNamespace

import pytest

from baton.client.requests import build_request
from baton.config.builtin_families import FLUX
from baton.errors import invalid
from baton.v1.gateway_pb2 import Model
from baton_gateway.planning.defaults import Defaults
from baton_gateway.planning.edits import task_of
from baton_gateway.planning.request import TemplateOptions
from baton_gateway.planning.start_checks import try_defaults
from tests.support.cases import raises


def planned(defaults, plan=lambda message: message, tasks=("image",), **options):
    return Defaults(defaults).plan(build_request("a", options), TemplateOptions(), tasks, plan)


def test_default_options_lie_key_by_key_beneath_a_requests_own():
    defaults = {"options": {"eta": 0.5, "sigmas": [1, 0.5], "clip_skip": 2}}
    message, notices = planned(defaults, options={"eta": 0, "sigmas": [0.9], "own": "a"})
    assert (message.options, notices) == ({"eta": 0, "sigmas": [0.9], "clip_skip": 2, "own": "a"}, [])


def test_only_the_default_option_that_does_not_fit_gives_way():
    def plan(message):
        if "crop" in message.options:
            raise invalid("options.crop", "is unknown")
        return message

    message, notices = planned({"options": {"eta": 0.5, "crop": 8}}, plan)
    assert (message.options, len(notices)) == ({"eta": 0.5}, 1)
    assert not planned({"options": {"crop": 8}}, plan)[0].HasField("options")
    with raises("INVALID_ARGUMENT", field="options.crop"):
        planned({"options": {"crop": 8}}, plan, options={"crop": 4})


@pytest.mark.parametrize(
    ("tasks", "options", "size"),
    [
        (["image", "redraw"], {}, "96x64"),
        (["edit", "redraw"], {"images": [b"a"]}, "96x64"),
        (["image", "redraw"], {"images": [b"a"]}, ""),
        (["edit", "redraw"], {"images": [b"a"], "strength": 0.5}, ""),
        (["edit", "inpaint"], {"images": [b"a"], "mask": b"b"}, ""),
        (["edit", "control"], {"control": {"depth": b"a"}}, ""),
    ],
)
def test_a_default_size_does_not_stretch_a_picture_that_is_drawn_over(tasks, options, size):
    assert planned({"size": "96x64"}, tasks=tasks, **options)[0].size == size


def model_with(defaults, options_by_task, required=None):
    """Stands in for a stock pipeline that has these tasks, each with these options, and no use for guidance."""

    def work(request, scales):
        task = "control" if "control" in request.options else task_of(request, list(options_by_task))[0]
        given = request.options.get("options", {})
        if task not in options_by_task:
            raise invalid("images", f"the task {task} is not among its own")
        for key in set(given) - set(options_by_task[task]):
            raise invalid(f"options.{key}", "is unknown")
        if required and required not in given:
            raise invalid(f"options.{required}", "is missing")
        if request.guidance:
            raise invalid("guidance", "has no use")

    return SimpleNamespace(
        alias="m",
        defaults=Defaults(defaults),
        tasks=list(options_by_task),
        writer=None,
        pipeline=FLUX.pipelines[0],
        work=work,
        scales=lambda adapters: {},
        describe=lambda: Model(controlnets=["depth"]),
    )


@pytest.mark.parametrize("task", ["edit", "redraw", "inpaint", "control"])
def test_the_defaults_of_a_model_that_needs_a_picture_are_tried_with_one(task):
    try_defaults(model_with({"steps": 3}, {task: []}))
    with raises("FAILED_PRECONDITION", "do not fit it: guidance"):
        try_defaults(model_with({"guidance": 3}, {task: []}))


def test_a_default_option_must_fit_one_of_the_tasks():
    tasks = {"image": ["eta"], "inpaint": ["eta", "crop"]}
    try_defaults(model_with({"options": {"crop": 8}}, tasks))
    try_defaults(model_with({"steps": 3}, tasks, required="eta"))  # which each request is to give
    with raises("FAILED_PRECONDITION", "options.corp: is unknown"):
        try_defaults(model_with({"options": {"corp": 8}}, tasks))
