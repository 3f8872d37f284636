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
from baton.cli.calibration.sweep import Trials, is_good
from baton.cli.sample_prompts import prompt_for
from baton.client.clients import Client
from baton.client.events import Model
from baton.config.calibrations import Calibration, Trial, read_folder, user_folder
from baton.config.step_caches import CONFIGS, backend_name
from baton.errors import BatonError, invalid
from baton.telemetry.logs import printable

_PROMPTS, _MAX_PROMPTS = 32, 1000
_REQUEST_FLAGS = {
    name: options.REQUEST_FLAGS[name] for name in ("steps", "guidance", "size", "images", "mask", "options")
}


@options.with_flags(_REQUEST_FLAGS, options.CLIENT_FLAGS)
def calibrate(
    context: typer.Context,
    cache_backend: Annotated[list[str], Option(help=f"{', '.join(CONFIGS)} or all; repeatable.")],
    model: options.ModelArgument = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder. Default: one where `baton serve` looks.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help=f"A file of prompts, as for generate. Default: {_PROMPTS} short ones.")
    ] = None,
    psnr: Annotated[float, Option(min=10, max=55, help="The quality that the recommendation must keep, in dB.")] = 40,
    **flags: Any,
) -> None:
    """Fit a step cache to a model, and find its fastest settings that keep the quality."""
    backends = list(CONFIGS if "all" in cache_backend else dict.fromkeys(map(backend_name, cache_backend)))
    if "" in backends:
        raise invalid("cache_backend", f"none has nothing to calibrate; the backends are {', '.join(CONFIGS)}")
    texts = _read_prompts(prompts) if prompts else [prompt_for(number) for number in range(_PROMPTS)]
    # With no sampled text, a seed draws from the same prefix in every trial.
    request = options.request_options(dict.fromkeys(options.REQUEST_FLAGS) | flags | {"model": model})
    request["mode"] = "direct"
    if output:
        output.mkdir(parents=True, exist_ok=True)
    with options.gateway_access(context) as access, Client(**access) as client:
        served = _model_named(client, request.get("model"))
        if "all" in cache_backend:  # those that its network allows. An older server names none, and has them all
            backends = [name for name in backends if name in served.features] or backends
        if "unconditional" in served.tasks and not prompts:
            texts = [""] * _PROMPTS
        print(f"drawing {len(texts)} pictures with no cache", file=sys.stderr)
        trials, identity = Trials(client, texts, request, _report), served.identity
        folder = output or user_folder() / identity
        folder.mkdir(parents=True, exist_ok=True)
        for backend in backends:
            calibration = trials.calibrate(backend, identity, psnr)
            _summarise(calibration)
            print(calibration.write(folder), flush=True)
    alike = [found for found in read_folder(folder) if (found.model, found.steps) == (identity, trials.steps)]
    plot.draw(alike, folder / "calibration.png")
    print(folder / "calibration.png")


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
