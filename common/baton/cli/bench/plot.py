"""Throughput against latency, with a point for each concurrency."""

from pathlib import Path
from typing import Any

from baton.cli.figures import save_figure


def draw(reports: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    rates = [report["requests_per_s"] for report in reports]
    for name, style in (("p50", "o-"), ("p99", ".--")):
        axes.plot(rates, [report["latency_s"][name] for report in reports], style, label=name)
    for report, rate in zip(reports, rates, strict=True):
        label = f"{report['concurrency']}" + (f" ({report['failed']} failed)" if report["failed"] else "")
        axes.annotate(label, (rate, report["latency_s"]["p50"]), xytext=(6, -11), textcoords="offset points")
    axes.set(xlabel="Throughput (requests/s)", ylabel="Latency (s)", xlim=(0, 1.1 * max(rates)), ylim=(0, None))
    axes.set_title("Each point is labelled with its requests in flight", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)
