"""One call of a pipeline, which pauses wherever it would run a network."""

import copy
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers
import grpc
import torch
from diffusers.guiders.guider_utils import BaseGuidance

from baton.errors import BatonError, blocked, invalid, summary, unusable
from baton_services.backends.lora import Scales, use_loras_by_row
from baton_services.runtime.faults import is_out_of_memory, not_finite
from baton_services.stock import memo, networks
from baton_services.stock.hollow import Imitation, imitate_writing
from baton_services.stock.model import StockModel
from baton_services.stock.networks import NetworkCall, cast_floats, is_autoencoder, tensors_in
from baton_services.stock.notices import collected
from baton_services.stock.paused_call import Pause, PausedCall
from baton_services.stock.record import Unrecordable
from baton_services.stock.seeding import SeededDraws
from baton_services.stock.siblings import GUIDER, Sibling, is_modular
from baton_services.stock.steps import StepWatcher
from baton_services.stock.tape import Tape
from baton_services.stock.video import DeferredDecoding, video_of

_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")  # of diffusers' outputs
HANG_SECONDS = 30.0  # a pipeline's own code takes this long between two networks only if it hangs
_LONGEST_TUPLE = 4  # of other defaults, such as a size or a list of layers


class AbsentNetwork(BatonError):
    def __init__(self, name: str) -> None:
        problem = f"this request makes the pipeline run its {name} in a stage that does not hold it"
        super().__init__(grpc.StatusCode.FAILED_PRECONDITION, f"{problem}; serve the model with --pipeline stock_dit")
        self.name = name


@dataclass(frozen=True)
class Inputs:
    sibling: Sibling
    values: Mapping[str, Any]  # by the keys of `Sibling.arguments`. "images" and "control" are lists of pictures
    options: Mapping[str, Any] = field(default_factory=dict)
    controlnets: tuple[str, ...] = ()
    scales: Scales = field(default_factory=dict)
    cache_salt: str | None = None  # None keeps its pictures out of the memo
    defers_decoding: bool = False
    with_solver: Callable[[Any], Any] | None = None  # turns the call's copy of the scheduler into the one that it uses


class PipelineCall:
    """Only one thread at a time may drive it."""

    def __init__(
        self,
        model: StockModel,
        inputs: Inputs,
        seed: int,
        tape: Tape | None = None,
        steps: StepWatcher | None = None,
        notices: Sequence[str] = (),
    ) -> None:
        self.model, self.inputs = model, inputs
        self.notices = list(notices)
        self.steps = steps or StepWatcher()
        self.decode: Callable[[NetworkCall], Any] = _run  # runs an autoencoder's `decode`
        self.hang_seconds = HANG_SECONDS
        self.calls = 0  # of any network
        self.encoders_drew = False  # random numbers had been drawn by the end of the last encoder's call
        self.is_for_caller = False  # a trial's picture goes nowhere, so a safety checker may flag it
        self._tape, self._seed = tape, seed
        self._generator = torch.Generator().manual_seed(seed)  # on the CPU, so that a seed means the same on any device
        self._draws = SeededDraws(seed)
        self._deferred = DeferredDecoding() if inputs.defers_decoding else None
        self._past_encoders = self._has_passed = False
        pipeline = model.pipeline(inputs.sibling.kind, inputs.controlnets)
        self._call = PausedCall[NetworkCall](partial(self._run, pipeline), model.device)

    @property
    def request(self) -> NetworkCall | None:
        """The call that it waits for. None while its own code runs, and once it has ended."""
        return None if self.is_busy else self._call.request

    @property
    def is_busy(self) -> bool:
        return self._call.running_since is not None

    @property
    def done(self) -> bool:
        return not self.is_busy and self._call.request is None

    @property
    def result(self) -> Any:
        return self._call.result

    def resume(self, reply: Any) -> None:
        assert self.request
        self._has_passed |= self.request.is_pass
        self._call.resume(reply)

    def run_until(self, wanted: Callable[[NetworkCall], bool], patience: float | None = None) -> NetworkCall | None:
        """Runs the networks that it asks for, up to a call that is wanted or to its end.

        With `patience`, it also returns when the pipeline's own code has run for that many seconds, and is then busy.
        """
        while self._wait(patience) and (request := self.request):
            if wanted(request):
                return request
            self.resume(self.answer(request))
        return None

    def answer(self, call: NetworkCall) -> Any:
        model, network = self.model, self.model.networks[call.network]
        is_imitated = call.network in model.absent
        if is_imitated and not (model.is_imitating and not self._past_encoders):
            raise AbsentNetwork(call.network)
        if call.is_pass:
            with use_loras_by_row([call.scales]):
                return _run(call)
        if is_autoencoder(network):  # see `intercept`
            call.args, call.kwargs = cast_floats((call.args, call.kwargs), network.dtype)
        if self._deferred and self._deferred.takes(call):
            return self._deferred.stand_in(call)
        salt = self.inputs.cache_salt
        scope = memo.scope.set(None if salt is None else json.dumps([salt, sorted(call.scales.items())]))
        try:
            with (
                model.lock,
                use_loras_by_row([call.scales]),
                Imitation(self._seed) if is_imitated else nullcontext(),
                self._draws if call.method == "generate" else nullcontext(),
            ):
                run = self.decode if call.method == "decode" else _run
                output = imitate_writing(network, call) if is_imitated and call.method == "generate" else run(call)
        finally:
            memo.scope.reset(scope)
        if call.method == "decode" and not all(tensor.isfinite().all() for tensor in tensors_in(output)):
            raise not_finite()  # the pipeline would make black pixels of them
        if call.network in model.encoders:
            fresh = torch.Generator().manual_seed(self._seed).get_state()
            self.encoders_drew = bool(self._draws.generators) or not torch.equal(self._generator.get_state(), fresh)
        return output

    def close(self) -> None:
        self._call.close()

    def _wait(self, patience: float | None) -> bool:
        try:
            if self._call.wait(self.hang_seconds if patience is None else patience):
                return True
        except Exception as error:
            if refusal := self._refusal(error):
                raise refusal from error
            raise
        if time.monotonic() - (self._call.running_since or 0) < self.hang_seconds:
            return False
        self.close()
        raise BatonError(grpc.StatusCode.INTERNAL, f"the pipeline's own code hung for {self.hang_seconds:g} s")

    def _refusal(self, error: Exception) -> BatonError | None:
        """Before its first pass, a pipeline refuses its arguments with a ValueError, or trips over an option."""
        if isinstance(error, Unrecordable):
            return unusable(f"{error}; serve the model with --pipeline stock_dit")
        if self._has_passed or isinstance(error, BatonError) or is_out_of_memory(error):
            return None
        if not isinstance(error, ValueError) and not self.inputs.options:
            return None
        given = {self.inputs.sibling.arguments[name]: name for name in self.inputs.values}
        given |= dict.fromkeys(self.inputs.options, "options")
        named = [given[word] for word in re.findall(r"\w+", str(error).lower()) if word in given]
        blamed = (
            "strength" if "strength" in named else next(iter(named), "options" if self.inputs.options else "request")
        )
        blamed = "size" if blamed in ("width", "height") else blamed
        return invalid(blamed, f"the pipeline refuses this request ({summary(error)[:300]})")

    def _run(self, shared: Any, pause: Pause[NetworkCall]) -> Any:
        def hand_over(call: NetworkCall) -> Any:
            self.calls += 1
            call.scales = self.inputs.scales
            if call.network not in self.model.encoders:
                self._past_encoders = True
            elif self._tape:
                self._tape.note_encoder()
            return pause(call)

        networks.pause.set(hand_over)
        collected.set(self.notices)
        copied = {}
        if self.inputs.with_solver:
            copied[id(shared.scheduler)] = self.inputs.with_solver(copy.deepcopy(shared.scheduler))
        pipeline = _own_copy(shared, copied)
        arguments = self._arguments(pipeline)
        if self._tape:
            self._tape.attach(pipeline)
        try:
            with (
                self.steps.watching(getattr(pipeline, "scheduler", None)),
                self._draws,
                use_loras_by_row([self.inputs.scales]),
            ):
                if is_modular(type(pipeline)):
                    return pipeline(**arguments, output="images")[0]
                output = pipeline(**arguments)
                if self.is_for_caller and any(any(getattr(output, name, None) or ()) for name in _FLAGS):
                    raise blocked("result")  # the pipeline's own safety checker has blacked it out
                return video_of(pipeline, output, self._deferred) if self.inputs.sibling.makes_videos else output[0][0]
        finally:
            vars(pipeline).clear()  # the tape's methods refer to it, and the cycle would keep its tensors

    def _arguments(self, pipeline: Any) -> dict[str, Any]:
        sibling = self.inputs.sibling
        arguments = {name: sibling.options[name].convert(value) for name, value in self.inputs.options.items()}
        arguments = _fitted_schedules(sibling, self.inputs.values) | arguments
        for name, value in self.inputs.values.items():
            argument = sibling.arguments[name]
            if argument == GUIDER:
                vars(pipeline)[GUIDER] = pipeline.guider.new(guidance_scale=value)
                continue
            if isinstance(value, list):  # pictures. One is given bare, unless the argument's name is a plural
                value = (
                    [picture.copy() for picture in value]
                    if len(value) > 1 or argument.endswith("s")
                    else value[0].copy()
                )
            arguments[argument] = value
        own = {"generator": self._generator, "output_type": "np" if sibling.makes_videos else "pil"}
        return arguments | {name: value for name, value in own.items() if name in sibling.parameters}


def _fitted_schedules(sibling: Sibling, values: Mapping[str, Any]) -> dict[str, Any]:
    """A default with an entry for each of the default steps fits no others, so it is stretched to the request's.

    One that is a schedule of guidance gives way to the request's own guidance.
    """
    usual, fitted = sibling.default("steps"), dict[str, Any]()
    steps = values.get("steps", usual)
    for name, parameter in sibling.parameters.items():
        if isinstance(parameter.default, list | tuple) and len(parameter.default) == usual > _LONGEST_TUPLE:
            stretched = [parameter.default[index * usual // steps] for index in range(steps)]
            fitted[name] = None if "guidance" in name and "guidance" in values else stretched
    return fitted


def _run(call: NetworkCall) -> Any:
    return call.function(*call.args, **call.kwargs)


def _own_copy(pipeline: Any, copied: dict[int, Any]) -> Any:
    """Copies what a call changes: the pipeline, any pipelines inside it, and their schedulers and guiders."""
    own = object.__new__(type(pipeline))
    for name, value in vars(pipeline).items():
        if isinstance(value, diffusers.DiffusionPipeline):
            value = _own_copy(value, copied)
        elif isinstance(value, diffusers.SchedulerMixin | BaseGuidance):
            value = copy.deepcopy(value, copied)
        vars(own)[name] = value  # not through setattr, which would rewrite the pipeline's configuration
    return own
