"""Speed against quality, with plain fewer steps as the line to beat."""

from pathlib import Path

from baton.cli.figures import save_figure
from baton.config.calibrations import Calibration, Trial


def draw(calibrations: list[Calibration], path: Path) -> None:
    """Plots calibrations, which must share a model and a step count."""
    from matplotlib.figure import Figure  # slow to import

    first = calibrations[0]

    def points(trials: list[Trial]) -> tuple[list[float], list[float]]:
        return [first.steps / trial.computed for trial in trials], [trial.psnr for trial in trials]

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*points(first.fewer_steps), "k--", label="fewer steps, no cache")
    for calibration in calibrations:
        [line] = axes.plot(*points(calibration.trials), ".-", label=calibration.backend)
        chosen = [trial for trial in calibration.trials if trial.config == calibration.recommended]
        axes.plot(*points(chosen), "*", color=line.get_color(), markersize=16, markeredgecolor="black")
    axes.plot([], [], "w*", markersize=14, markeredgecolor="black", label="recommended")
    axes.set_xscale("log")
    speeds = [1, 1.5, 2, 3, 4, 6, 8]
    axes.set_xticks(speeds, [f"{speed}\N{MULTIPLICATION SIGN}" for speed in speeds])
    axes.minorticks_off()
    axes.set(
        xlim=(0.95, 10), xlabel=f"Speed: {first.steps} steps / steps computed", ylabel="PSNR against uncached (dB)"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)
