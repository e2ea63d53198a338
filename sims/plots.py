"""Charts of each class's share over time, with one panel for each run."""

import itertools
import math
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from rackbank.common.errors import BadInput
from rackbank.sims.extras import require_package
from rackbank.sims.run import RunResult, mean_sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf")
CLASSES_DRAWN = 10
_PANELS_ACROSS = 3


def check_plot_path(path: Path) -> None:
    """Rejects a bad `--plot` path before the run, so that a typo doesn't waste the run."""
    if path.suffix.lower() not in FORMATS:
        raise BadInput(f"--plot: {path} has no known ending; use {', '.join(FORMATS)}")
    if not path.parent.is_dir() or path.is_dir():
        raise BadInput(f"--plot: {path} can't be written; name a file in a folder that exists")
    require_package("matplotlib", "--plot")


def plot_shares(results: Mapping[str, RunResult], path: Path) -> None:
    """Writes a chart with one panel for each result, titled by its key."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    first = next(iter(results.values()))
    totals = mean_sample(first.samples).ideal
    largest = sorted(totals, key=totals.__getitem__, reverse=True)[:CLASSES_DRAWN]
    names = [name for name in totals if name in largest]
    across = min(len(results), _PANELS_ACROSS)
    down = math.ceil(len(results) / across)
    figure = Figure(figsize=(max(8, 4.6 * across), 0.6 + 3.4 * down), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for axes, (title, result) in zip(panels, results.items(), strict=False):
        _draw(axes, title, result, names)
    for axes in panels[len(results) :]:
        axes.set_visible(False)
    for axes in panels[::across]:
        axes.set_ylabel("% of the cluster")
    panels[0].set_ylim(bottom=0)
    handles = [Line2D([], [], color=f"C{index}", linewidth=2) for index in range(len(names))]
    handles.append(Line2D([], [], color="0.3", linestyle="--", linewidth=1))
    labels, left_out = [*names, "ideal"], len(totals) - len(names)
    note = f"{left_out} smaller classes are not drawn" if left_out else None
    ncols = min(len(labels), 6)
    figure.legend(
        handles, labels, loc="outside lower center", ncols=ncols, frameon=False, title=note
    )
    figure.savefig(path, dpi=110)


def _draw(axes: "Axes", title: str, result: RunResult, names: list[str]) -> None:
    # A sample stands for the period before it, so it is drawn as a step.
    edges = [0.0, *(sample.t for sample in result.samples)]
    points = 100 / result.capacity
    for index, name in enumerate(names):
        usage = [sample.usage.get(name, 0.0) * points for sample in result.samples]
        ideal = [sample.ideal.get(name, 0.0) * points for sample in result.samples]
        axes.stairs(usage, edges, baseline=None, color=f"C{index}", linewidth=2, alpha=0.85)
        axes.stairs(ideal, edges, baseline=None, color=f"C{index}", linewidth=1, linestyle="--")
    faults = [fault for fault in result.faults if fault.members]
    for t, simultaneous in itertools.groupby(faults, attrgetter("t")):
        axes.axvline(t, color="0.5", linewidth=0.8)
        label = ", ".join(dict.fromkeys(fault.action for fault in simultaneous))
        text = axes.annotate(label, (t, 1), (-2, -2), ("data", "axes fraction"), "offset points")
        text.set(rotation=90, ha="right", va="top", fontsize=8, color="0.3")
    axes.set(title=title, xlabel="seconds", xlim=(0, edges[-1]))
    axes.margins(y=0.2 if result.faults else 0.05)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.2)
