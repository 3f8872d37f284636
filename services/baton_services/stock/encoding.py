"""The encoder stage's part of a call: it runs as far as the encoders go, and records what they gave."""

from contextlib import closing
from dataclasses import dataclass

from baton_services.stock import record
from baton_services.stock.model import StockModel
from baton_services.stock.networks import NetworkCall
from baton_services.stock.pipeline_call import HANG_SECONDS, Inputs, PipelineCall
from baton_services.stock.tape import Tape


@dataclass(frozen=True)
class Encoded:
    record: bytes
    is_random: bool  # it depends on the seed
    next_call: NetworkCall | None  # the first of a network that is no encoder


def encode(model: StockModel, inputs: Inputs, seed: int, hang_seconds: float = HANG_SECONDS) -> Encoded:
    tape = Tape()
    with closing(PipelineCall(model, inputs, seed, tape)) as call:
        call.hang_seconds = hang_seconds
        next_call = call.run_until(lambda request: request.network not in model.encoders)
        data = record.to_bytes([tape.entries, call.notices], model.device, model.dtype)
        return Encoded(data, call.encoders_drew, next_call)


def replaying(model: StockModel, data: bytes) -> tuple[Tape, list[str]]:
    """Returns a tape for one call, and what the pipeline warned of in the encoder stage."""
    entries, notices = record.from_bytes(data, model.device, model.dtype)
    return Tape(entries), notices
