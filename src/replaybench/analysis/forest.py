"""Paired differences from the baseline, as a forest plot."""

import math
from typing import Any

from matplotlib.figure import Figure

from replaybench.analysis.drawing import (
    INK,
    MUTED,
    WIDTH,
    add_axes,
    blank_figure,
    scale_without_collapses,
    shortened,
    text_width,
)
from replaybench.analysis.statistics import Difference
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.text import points

_COLOURS = {"better": "#12795a", "worse": "#b8382f", "undecided": MUTED}
_ROW = 0.27

_Row = tuple[str, Difference, str, str]  # label, difference, colour, words


def differences_figure(section: SectionSummary) -> Figure | None:
    rows = [
        (arm.label, arm.comparison.difference, _COLOURS[arm.comparison.outcome], arm.comparison.verdict)
        for arm in section.arms
        if arm.comparison and arm.comparison.difference
    ]
    if not rows or not section.baseline:
        return None
    rows.sort(key=lambda row: -row[1].mean)
    return _forest(rows, f"Points of accuracy above {shortened(section.baseline.label)}")


def _forest(rows: list[_Row], axis_label: str) -> Figure:
    labels = [shortened(label) for label, *_ in rows]
    figures = [points(difference) for _, difference, *_ in rows]
    left, figures_width = text_width(labels) + 0.25, text_width(figures) + 0.25
    width = WIDTH - left - figures_width - text_width(words for *_, words in rows) - 0.3
    figure = blank_figure(_ROW * len(rows) + 0.8)
    axes = add_axes(figure, left, 0.55, width, _ROW * len(rows) + 0.15)
    low, high = scale_without_collapses([difference for _, difference, *_ in rows], including=0)
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.3, -0.7), yticks=[], xlabel=axis_label)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=7, steps=[1, 2, 5, 10])
    axes.axvline(0, color=INK, linewidth=0.9)
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for row, (_, difference, colour, words) in enumerate(rows):
        if math.isfinite(difference.margin):
            axes.plot([100 * difference.low, 100 * difference.high], [row, row], color=colour, linewidth=1.8)
        off_scale = 100 * difference.mean < low
        axes.plot(max(100 * difference.mean, low), row, "<" if off_scale else "o", color=colour, ms=6, clip_on=False)
        axes.text(-0.15 / width, row, labels[row], ha="right", **beside)
        axes.text(1 + figures_width / width, row, figures[row], ha="right", **beside)
        axes.text(1 + (figures_width + 0.2) / width, row, words, color=colour, **beside)
    return figure
