"""Speed against quality, with plain fewer steps as the line to beat."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from baton.cli.figures import save_figure
from baton.config.calibrations import Trial

PLAIN = "fewer steps"
_SPEEDS = [1, 1.5, 2, 3, 4, 6, 8, 12, 16, 25, 50]


def draw(steps: int, lines: Mapping[str, Sequence[Trial]], chosen: Sequence[Trial], path: Path) -> None:
    """`lines` has each method's trials, and `steps` are those of the full schedule."""
    from matplotlib.figure import Figure  # slow to import

    def points(trials: Sequence[Trial]) -> tuple[list[float], list[float]]:
        return [steps / trial.computed for trial in trials], [trial.psnr for trial in trials]

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for name, trials in lines.items():
        axes.plot(*points(trials), "k.--" if name == PLAIN else ".-", label=name)
    axes.plot(*points(chosen), "*", color="none", markersize=16, markeredgecolor="black", label="chosen")
    axes.set_xscale("log")
    axes.set_xticks(_SPEEDS, [f"{speed}\N{MULTIPLICATION SIGN}" for speed in _SPEEDS])
    axes.minorticks_off()
    fastest = max(steps / trial.computed for trials in lines.values() for trial in trials)
    axes.set(xlim=(0.95, 1.2 * fastest), xlabel=f"Speed: {steps} steps / steps computed")
    axes.set(ylabel="PSNR against the full schedule (dB)")
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)
