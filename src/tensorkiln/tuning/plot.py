"""Draws a model's latency against the time spent tuning it."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorkiln.base.errors import TensorkilnError
from tensorkiln.base.files import atomic_write

PLOT_NAME = "latency.svg"


def require_plotting() -> None:
    if not find_spec("matplotlib"):
        raise TensorkilnError("Tuning needs Matplotlib. Install Tensorkiln with its `tune` extra.")


def write_plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.step(*zip(*report["curve"], strict=True), where="post", label="From the kernels' times")
    ends = [0, report["seconds"]], [report["before_ms"], report["after_ms"]]
    axes.plot(*ends, "o", label="The whole model, measured")
    axes.set(xlabel="Tuning time, s", ylabel="Latency, ms")
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format="svg")
