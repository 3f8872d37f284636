"""The `Loader` for diffusers' own pipelines, which `baton_services.stock` runs."""

from functools import partial
from weakref import WeakKeyDictionary

import structlog
import torch

from baton.config.checkpoint import Checkpoint
from baton.config.families import detect_family
from baton.config.topology import VAE_STAGE
from baton.errors import unusable
from baton_services.offload.offloader import offloader_for
from baton_services.runtime.device import CPU
from baton_services.stock import adapters
from baton_services.stock.activations import count_activations
from baton_services.stock.blocks import patch_blocks
from baton_services.stock.compiling import CompiledBlocks
from baton_services.stock.expecting import expected_findings
from baton_services.stock.model import Findings, StockModel
from baton_services.stock.networks import is_autoencoder
from baton_services.stock.pipeline_call import AbsentNetwork
from baton_services.stock.rehearsal import Rehearsal, rehearse
from baton_services.stock.trial import try_tasks
from baton_services.stock.video import VAE
from baton_services.weights import pretrained
from baton_services.weights.build import BuildConfig, LoadedModel, MemoryEstimate
from baton_services.weights.components import CONTROLNET, Components
from baton_services.weights.identity import combine

log = structlog.get_logger()

compiles = True
_rehearsed: WeakKeyDictionary[Checkpoint, tuple[StockModel, Rehearsal]] = WeakKeyDictionary()


def rehearsed(checkpoint: Checkpoint, build: BuildConfig) -> tuple[StockModel, Rehearsal]:
    """The model with every network hollow, and what its rehearsal found. Planning and loading share them."""
    if checkpoint not in _rehearsed:
        with pretrained.loading(checkpoint, build):
            model = StockModel(Components(checkpoint, build.controlnets), CPU, torch.float32)
            may_split = len(detect_family(checkpoint).pipelines[0].stages) > 1
            _rehearsed[checkpoint] = model, rehearse(model, may_split)
    return _rehearsed[checkpoint]


def _networks_held(model: StockModel, rehearsal: Rehearsal, build: BuildConfig) -> list[str]:
    if build.kind == "encoder":
        return [] if rehearsal.why_one_stage else model.encoders
    if build.stage == VAE_STAGE:
        if not rehearsal.tasks[0].sibling.makes_videos:
            raise unusable("pipeline: only a model that makes videos can have a stage vae")
        return [VAE]
    splits = not (rehearsal.why_one_stage or build.own_prefix)
    return [name for name in model.networks if not (splits and name in model.encoders)]


def expected_model(checkpoint: Checkpoint, build: BuildConfig) -> StockModel:
    """The hollow model, with the findings that can be expected of its trial."""
    model, rehearsal = rehearsed(checkpoint, build)
    model.findings = expected_findings(model, rehearsal, splits=not (rehearsal.why_one_stage or build.own_prefix))
    return model


def degrees(checkpoint: Checkpoint) -> list[int]:
    return [1]


def estimate(checkpoint: Checkpoint, build: BuildConfig) -> MemoryEstimate:
    model, rehearsal = rehearsed(checkpoint, build)
    sizes = {name: model.components.weight_bytes(name, build) for name in _networks_held(model, rehearsal, build)}
    count = partial(count_activations, model, rehearsal.tasks[0], build)
    components = partial(model.offloaded_sizes, sizes, build.dtype)
    size = sum(sizes.values())
    return MemoryEstimate(size, token_bytes=0, context_length=0, count_activations=count, components=components)


def load(checkpoint: Checkpoint, build: BuildConfig) -> LoadedModel:
    hollow, rehearsal = rehearsed(checkpoint, build)
    components = hollow.components
    with pretrained.loading(checkpoint, build):
        model = StockModel(components, build.device, build.dtype, offloader_for(build))
        held = _networks_held(model, rehearsal, build)
        for number, name in enumerate(held, 1):
            model.put(name, components.read(name, build))
            build.progress(number / len(held))
        model.only_decodes = build.stage == VAE_STAGE
        if model.only_decodes:
            model.findings = Findings(rehearsal.tasks)
        elif build.kind == "dit":
            _patch_denoisers(model, build)
            model.findings = _try(model, rehearsal, build)
        elif rehearsal.why_one_stage:
            log.info("the pipeline does not split into stages, so this worker is idle", cause=rehearsal.why_one_stage)
        # Calibrations are found by the stage's identity, so neither the stages nor the ControlNets may change it.
        own = [name for name in held if (name in model.encoders) == (build.kind == "encoder")]
        # The fingerprint is the base model's, so only this identity can tell that `--component` replaced a network.
        own += [name for name in held if name not in own and components.is_replaced(name)]
        identities = {name: components.identity(name) for name in own}
    model.controlnet_ids = {
        name: identities.pop(CONTROLNET + name) for name in components.controlnets if CONTROLNET + name in identities
    }
    stage_id = combine({name: identity.encode() for name, identity in identities.items()})
    return LoadedModel(model, sum(weight.numel() for weight in model.modules.parameters()), "", stage_id, stage_id)


def _patch_denoisers(model: StockModel, build: BuildConfig) -> None:
    networks = [own for name, own in model.networks.items() if name not in model.encoders and not is_autoencoder(own)]
    if build.compile:  # first, so that skipping happens around the compiled code
        model.compile_blocks = CompiledBlocks(model, networks).compile
    for network in networks:
        patch_blocks(network)


def _try(model: StockModel, rehearsal: Rehearsal, build: BuildConfig) -> Findings:
    splits = bool(model.absent)
    while True:
        try:
            return try_tasks(model, rehearsal, splits)
        except AbsentNetwork as absent:
            log.info("the pipeline runs an encoder late, so the DiT stage holds it too", network=absent.name)
            model.put(absent.name, model.components.read(absent.name, build))


def meta_adapter_targets(checkpoint: Checkpoint, build: BuildConfig) -> adapters.Targets:
    model, rehearsal = rehearsed(checkpoint, build)
    return adapters.targets_of(model, _networks_held(model, rehearsal, build))


def adapter_targets(model: StockModel) -> adapters.Targets:
    return adapters.targets_of(model, [name for name in model.networks if name not in model.absent])


read_adapter = adapters.read
