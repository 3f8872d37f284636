"""Trial requests at start-up. Without them, every caller would be refused for a setting that it never sent."""

from baton.errors import BatonError, unusable
from baton.v1.gateway_pb2 import MODE_DIRECT, GenerateRequest
from baton_gateway.planning import rewriting
from baton_gateway.planning.request import TemplateOptions, check_request
from baton_gateway.planning.served_model import ServedModel


def try_defaults(model: ServedModel) -> None:
    """Plans a request that has only the model's defaults. The model's workers must have answered."""
    if not model.defaults:
        return
    trial = GenerateRequest(prompt="" if "unconditional" in model.tasks else "a")
    message, _ = model.defaults.fill(trial, TemplateOptions())
    try:
        parts = [(model, message)]
        if model.writer and message.mode != MODE_DIRECT:
            writing, drawing = rewriting.split_request(message, model.writer, model)
            parts = [(model.writer, writing), (model, drawing)]
        for served, part in parts:
            served.work(check_request(part, served.pipeline), served.scales(part.adapters))
    except BatonError as error:
        raise unusable(f"the defaults of model {model.alias!r} do not fit it: {error}") from None
