"""`baton calibrate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

from baton.cli import options
from baton.cli.batch.prompts import PromptFile
from baton.cli.calibration import plot
from baton.cli.calibration.presets import PresetSearch
from baton.cli.calibration.sweep import Trials, is_good
from baton.cli.sample_prompts import prompt_for
from baton.client.clients import Client
from baton.client.events import Model
from baton.config.calibrations import Calibration, Preset, Trial, read_folder, user_folder
from baton.config.choices import FITTED, OWN
from baton.config.pipeline_tasks import makes_videos
from baton.config.solvers import MAX_PASSES, solver_name
from baton.config.step_caches import CONFIGS, backend_name
from baton.errors import BatonError, invalid
from baton.telemetry.logs import printable

_PROMPTS, _MAX_PROMPTS = 32, 1000
_PSNR = 40
_REQUEST_FLAGS = {
    name: options.REQUEST_FLAGS[name] for name in ("steps", "guidance", "size", "images", "mask", "options")
}


@options.with_flags(_REQUEST_FLAGS, options.CLIENT_FLAGS)
def calibrate(
    context: typer.Context,
    model: options.ModelArgument = None,
    cache_backend: Annotated[
        list[str] | None, Option(help=f"Only fit these step caches: {', '.join(CONFIGS)} or all; repeatable.")
    ] = None,
    solver: Annotated[str | None, Option(help="fitted: only fit a solver, of --passes passes.")] = None,
    passes: Annotated[int | None, Option(min=1, max=MAX_PASSES, help="The fitted solver's passes.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder. Default: one where `baton serve` looks.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help=f"A file of prompts, as for generate. Default: {_PROMPTS} short ones.")
    ] = None,
    psnr: Annotated[float | None, Option(min=10, max=55, help=f"The quality to keep, in dB. Default: {_PSNR}.")] = None,
    **flags: Any,
) -> None:
    """Find the cheapest solver, step cache or step count that keeps a quality, and save it as the preset fast."""
    backends = _backends_of(cache_backend or [])
    _check_solver_flags(solver, passes, bool(backends), psnr)
    texts = _read_prompts(prompts) if prompts else [prompt_for(number) for number in range(_PROMPTS)]
    request = options.request_options(dict.fromkeys(options.REQUEST_FLAGS) | flags | {"model": model})
    # With no sampled text, a seed draws from the same prefix in every trial. The others override a server's defaults.
    request |= {"mode": "direct", "solver": OWN, "cache_backend": "none"}
    if output:
        output.mkdir(parents=True, exist_ok=True)

    with options.gateway_access(context) as access, Client(**access) as client:
        served = _model_named(client, request.get("model"))
        if makes_videos(served.tasks):
            raise invalid("MODEL", "makes videos, and a calibration compares pictures")
        if "unconditional" in served.tasks and not prompts:
            texts = [""] * _PROMPTS
        folder = output or user_folder() / served.identity
        if backends:
            if "all" in (cache_backend or ()):  # those that its network allows. An older server names none
                backends = [name for name in backends if name in served.features] or backends
            print(f"drawing {len(texts)} pictures with no cache", file=sys.stderr)
            trials = Trials(client, texts, request, _report)
            return _calibrate_caches(trials, backends, served.identity, psnr or _PSNR, folder)
        search = PresetSearch(client, served, texts, request, _report)
        _save_preset(search.fitted(passes) if passes else search.fast(psnr or _PSNR), folder)


def _backends_of(given: list[str]) -> list[str]:
    backends = list(CONFIGS if "all" in given else dict.fromkeys(map(backend_name, given)))
    if "" in backends:
        raise invalid("cache_backend", f"none has nothing to calibrate; the backends are {', '.join(CONFIGS)}")
    return backends


def _check_solver_flags(solver: str | None, passes: int | None, has_backends: bool, psnr: float | None) -> None:
    if solver is not None and solver_name(solver) != FITTED:
        raise invalid("--solver", f"{solver[:40]} has nothing to calibrate; only fitted has")
    if (solver is None) != (passes is None):
        raise invalid("--passes", "and --solver fitted go together")
    if solver and (has_backends or psnr):
        raise invalid("--cache-backend" if has_backends else "--psnr", "would do nothing with --solver fitted")


def _calibrate_caches(trials: Trials, backends: list[str], identity: str, target: float, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for backend in backends:
        calibration = trials.calibrate(backend, identity, target)
        _summarise(calibration)
        print(calibration.write(folder), flush=True)
    found = (own for own in read_folder(folder) if isinstance(own, Calibration))
    alike = [own for own in found if (own.model, own.steps) == (identity, trials.steps)]
    lines = {plot.PLAIN: trials.fewer_steps} | {own.backend: own.trials for own in alike}
    chosen = [trial for own in alike for trial in own.trials if trial.config == own.recommended]
    plot.draw(trials.steps, lines, chosen, folder / "calibration.png")
    print(folder / "calibration.png")


def _save_preset(preset: Preset, folder: Path) -> None:
    chosen, flag = preset.chosen, "--preset fast" if preset.name == "fast" else "--solver fitted"
    cost = f"{chosen.computed:.3g} of {preset.steps} steps at {chosen.psnr:.1f} dB"
    print(f"{flag}: {cost} with {json.dumps(chosen.config)}", file=sys.stderr)
    if chosen.computed > 0.9 * preset.steps and preset.target_psnr:
        print(f"hint: no setting saves much at {preset.target_psnr:g} dB; try a lower --psnr", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    print(preset.write(folder), flush=True)
    if preset.name == "fast":
        plot.draw(preset.steps, preset.trials, [chosen], folder / "fast.png")
        print(folder / "fast.png")


def _model_named(client: Client, alias: str | None) -> Model:
    models = client.models()
    if served := next((found for found in models if alias in (None, found.alias)), None):
        return next(loaded for loaded in client.models(load=served.alias) if loaded.alias == served.alias)
    raise invalid("MODEL", f"the server has no model {alias!r}; it has {', '.join(own.alias for own in models)}")


def _read_prompts(path: Path) -> list[str]:
    file = PromptFile.read(path)
    if len(file.lines) > _MAX_PROMPTS:
        raise invalid("--prompts", f"{path} has {len(file.lines)} prompts; the limit is {_MAX_PROMPTS}")
    texts, hints = [], file.hints()
    unused: set[str] = set()
    for number in file.lines:
        try:
            match file.options(number):
                case {"prompt": str(text), **others}:
                    texts.append(text)
                    unused.update(map(str, others))
                case _:
                    raise invalid("the line", "has no prompt")
        except BatonError as error:
            raise invalid("--prompts", f"{path}, line {number}: {error}") from None
    if unused:
        hints.append(f"a calibration sets its own options, and leaves out the file's {', '.join(sorted(unused))}")
    for hint in hints:
        print(f"hint: {printable(hint)}", file=sys.stderr)
    return texts


def _report(name: str, trial: Trial) -> None:
    print(f"  {name:<12}{trial.computed:6.1f} steps {trial.psnr:5.1f} dB", file=sys.stderr)


def _summarise(calibration: Calibration) -> None:
    chosen = next(trial for trial in calibration.trials if trial.config == calibration.recommended)
    cost = f"{chosen.computed:.1f} of {calibration.steps} steps at {chosen.psnr:.1f} dB"
    print(f"{calibration.backend}: {cost} with {json.dumps(chosen.config)}", file=sys.stderr)
    plain = calibration.fewer_steps[::-1]
    to_beat = np.interp(chosen.computed, [trial.computed for trial in plain], [trial.psnr for trial in plain])
    if to_beat > chosen.psnr:
        print(f"hint: at that cost, fewer steps with no cache give about {to_beat:.1f} dB", file=sys.stderr)
    if not is_good(chosen, calibration.target_psnr) or chosen.computed > 0.9 * calibration.steps:
        print(f"hint: no setting saves much at {calibration.target_psnr:g} dB; try a lower --psnr", file=sys.stderr)
