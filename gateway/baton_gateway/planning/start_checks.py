"""Trial requests at start-up. Without them, every caller would be refused for a setting that it never sent."""

from PIL import Image

from baton.client.requests import build_request
from baton.config.options import Options
from baton.errors import BatonError, unusable
from baton.v1.gateway_pb2 import GenerateRequest
from baton_gateway.planning import rewriting
from baton_gateway.planning.request import TemplateOptions, check_request
from baton_gateway.planning.served_model import ServedModel

_PICTURE_SIZE = (256, 256)


def try_defaults(model: ServedModel) -> None:
    """Plans a request that has only the model's defaults. The model's workers must have answered."""
    if not model.defaults:
        return
    errors = []
    for trial in _trials(model):
        error = _refusal(model, model.defaults.fill(trial, TemplateOptions(), model.tasks)[0])
        if error is None or str(error) == str(_refusal(model, trial)):  # the same without the defaults is not theirs
            return
        errors.append(error)
        if not (error.field or "").startswith("options"):  # only those differ from task to task
            break
    raise unusable(f"the defaults of model {model.alias!r} do not fit it: {errors[0]}")


def _trials(model: ServedModel) -> list[GenerateRequest]:
    """The least request for each of the model's tasks that draw, or else one that asks for text."""
    white = Image.new("RGB", _PICTURE_SIZE, "white")
    by_task: dict[str, Options] = {
        "image": {},
        "edit": {"images": [white]},
        "redraw": {"images": [white], "strength": 1},
        "inpaint": {"images": [white], "mask": white},
        "control": {"control": dict.fromkeys(model.describe().controlnets[:1], white)},
    }
    prompt = "" if "unconditional" in model.tasks else "a"
    trials = [build_request(prompt, options) for task, options in by_task.items() if task in model.tasks]
    return trials or [GenerateRequest(prompt=prompt)]


def _refusal(model: ServedModel, message: GenerateRequest) -> BatonError | None:
    try:
        parts = [(model, message)]
        if model.writer and not rewriting.is_direct(message):
            writing, drawing = rewriting.split_request(message, model.writer, model)
            parts = [(model.writer, writing), (model, drawing)]
        for served, part in parts:
            served.work(check_request(part, served.pipeline), served.scales(part.adapters))
    except BatonError as error:
        return error
    return None
