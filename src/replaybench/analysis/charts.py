"""Accuracy along the stream, and against compute. An arm looks the same in both."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from replaybench.analysis.averages import mean_curve
from replaybench.analysis.drawing import FAINT, INK, WIDTH, add_axes, blank_figure, shortened, text_width
from replaybench.analysis.summary import ArmSummary, SectionSummary

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fb5"]
_MARKERS = "osD^v"
_NAMED = 2 * len(_COLOURS)
_HEIGHT = 3.5

_Look = dict[str, Any]


def stream_figure(section: SectionSummary) -> Figure | None:
    looks = _looks(section)
    curves = [(curve, look) for arm, look in looks if (curve := mean_curve(arm))]
    if not curves:
        return None
    figure, width = _with_legend(looks)
    axes = add_axes(figure, 0.65, 0.55, width - 0.65, _HEIGHT - 0.7)
    for (positions, accuracies), look in curves:
        task_ends = [index for index, position in enumerate(positions) if position.is_integer()]
        axes.plot(positions, 100 * accuracies, markevery=task_ends, linewidth=1.4, markersize=4, **look)
    axes.set(xlabel="Tasks learnt", ylabel="Accuracy on the tasks seen so far, %")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    return figure


def compute_figure(section: SectionSummary) -> Figure | None:
    looks = _looks(section)
    if not looks:
        return None
    figure, width = _with_legend(looks, lines=False)
    panel = (width - 0.95) / 2
    left = add_axes(figure, 0.65, 0.55, panel, _HEIGHT - 0.7)
    right = add_axes(figure, 0.95 + panel, 0.55, panel, _HEIGHT - 0.7)
    _against_cost(left, looks, "flops", 1e-9, "GFLOPs")
    _against_cost(right, looks, "train_s", 1, "Seconds")
    left.set_ylabel("Final accuracy, %")
    right.tick_params(labelleft=False)
    return figure


def _against_cost(axes: Axes, looks: list[tuple[ArmSummary, _Look]], cost: str, scale: float, unit: str) -> None:
    costs = [arm.estimates[cost].mean * scale for arm, _ in looks]
    for spent, (arm, look) in zip(costs, looks, strict=True):
        accuracy = arm.estimates["accuracy"]
        if math.isfinite(accuracy.margin):
            ends = [100 * max(accuracy.low, 0), 100 * min(accuracy.high, 1)]
            axes.plot([spent, spent], ends, color=look["color"], linewidth=1, alpha=0.5)
        axes.plot(spent, 100 * accuracy.mean, markersize=6, **look)
    if 0 < 10 * min(costs) < max(costs):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if max(costs) > 300 * min(costs) else (1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
        unit += ", log scale"
    else:
        axes.set_xlim(0, 1.1 * max(costs) or 1)
        axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set_xlabel(unit)
    axes.grid(axis="y")


def _looks(section: SectionSummary) -> list[tuple[ArmSummary, _Look]]:
    """Arms from best to worst. Past the number that colours can tell apart, the worst are grey."""
    arms = sorted((arm for arm in section.arms if arm.finished), key=lambda arm: -arm.estimates["accuracy"].mean)
    looks, rank = [], 0
    for arm in arms:
        if arm is section.baseline:
            look = {"color": INK, "marker": "X", "zorder": 4}
        elif rank < _NAMED:
            colour, marker = _COLOURS[rank % len(_COLOURS)], _MARKERS[rank % len(_MARKERS)]
            look = {"color": colour, "marker": marker, "linestyle": "-" if rank < len(_COLOURS) else "--", "zorder": 3}
            rank += 1
        else:
            look = {"color": FAINT, "marker": ".", "zorder": 2}
        looks.append((arm, look))
    return looks


def _with_legend(looks: list[tuple[ArmSummary, _Look]], lines: bool = True) -> tuple[Figure, float]:
    """A figure with the legend at its right edge, and the width that is left."""
    entries = [(shortened(arm.label), look) for arm, look in looks if look["color"] != FAINT]
    grey = [look for _, look in looks if look["color"] == FAINT]
    if grey:
        entries.append((f"{len(grey)} more", grey[0]))
    width = WIDTH - text_width(label for label, _ in entries) - 0.8
    figure = blank_figure(_HEIGHT)
    handles = [Line2D([], [], markersize=5, **(look if lines else look | {"linestyle": ""})) for _, look in entries]
    # Matplotlib leaves out a label that starts with an underscore, so the names are set afterwards.
    legend = figure.legend(handles, ["name"] * len(handles), loc="upper left", bbox_to_anchor=(width / WIDTH, 0.99))
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)
    return figure, width
