"""Paired differences from the baseline, as a forest plot."""

import math
from typing import Any

from matplotlib.figure import Figure

from replaybench.analysis.drawing import (
    INK,
    INTERVAL,
    MUTED,
    OFF_SCALE,
    WIDTH,
    add_axes,
    blank_figure,
    scale_without_collapses,
    shortened,
    text_width,
)
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.text import change

_COLOURS = {"better": "#12795a", "worse": "#b8382f", "equal": "#0b5c9e", "undecided": MUTED}
_ROW = 0.27


def differences_figure(section: SectionSummary) -> Figure | None:
    """The best is at the top and to the right, whichever way the metric points."""
    metric, differences = section.metric, section.differences
    if not differences or not section.baseline:
        return None
    labels = sorted(differences, key=lambda label: -metric.sign * differences[label].mean)
    comparisons = {arm.label: arm.comparison for arm in section.arms if arm.comparison}
    figures = {label: change(difference, metric) for label, difference in differences.items()}
    left, figures_width = text_width(map(shortened, labels)) + 0.25, text_width(figures.values()) + 0.25
    width = WIDTH - left - figures_width - text_width(comparisons[label].verdict for label in labels) - 0.3
    figure = blank_figure(_ROW * len(labels) + 0.8)
    axes = add_axes(figure, left, 0.55, width, _ROW * len(labels) + 0.15)
    gains = [differences[label].times(metric.sign) for label in labels]
    limits = scale_without_collapses(gains, including=0, gap=math.inf if metric.is_users else 0.05)
    worst, best = (metric.sign * metric.scale * limit for limit in limits)
    words = shortened(f"{metric.words} {metric.averaged}".strip(), 50)
    what = f"Points of {words} above" if metric.is_share else f"Difference in {words} from"
    title = f"{what} {shortened(section.baseline.label)}" + " (lower is better)" * (not metric.higher_is_better)
    axes.set(xlim=(worst, best), ylim=(len(labels) - 0.3, -0.7), yticks=[], xlabel=title)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=7, steps=[1, 2, 5, 10])
    axes.axvline(0, color=INK, linewidth=0.9)
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for row, (label, gain) in enumerate(zip(labels, gains, strict=True)):
        shown, colour = differences[label].times(metric.scale), _COLOURS[comparisons[label].outcome]
        if gain.mean < limits[0]:
            axes.plot(worst, row, "<", color=colour, ms=6, clip_on=False, label=OFF_SCALE)
        else:
            if math.isfinite(shown.margin):
                axes.plot([shown.low, shown.high], [row, row], color=colour, linewidth=1.8, label=INTERVAL)
            axes.plot(shown.mean, row, "o", color=colour, ms=6, clip_on=False)
        axes.text(-0.15 / width, row, shortened(label), ha="right", **beside)
        axes.text(1 + figures_width / width, row, figures[label], ha="right", **beside)
        axes.text(1 + (figures_width + 0.2) / width, row, comparisons[label].verdict, color=colour, **beside)
    return figure
