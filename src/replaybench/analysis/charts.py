"""Accuracy or loss along the stream, against compute and over a sweep; and old loss against new."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from replaybench.analysis.arms import difference, learning_curve, mean_matrix, shared_seeds
from replaybench.analysis.drawing import (
    BREAK,
    FAINT,
    INK,
    INTERVAL,
    MUTED,
    WIDTH,
    add_axes,
    blank_figure,
    scale_without_collapses,
    shortened,
    text_width,
)
from replaybench.analysis.measures import Metric, metric_for
from replaybench.analysis.statistics import Estimate
from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.tables import lost_runs

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fb5"]
_MARKERS = "osD^v"
_NAMED: list[dict[str, Any]] = [
    {"color": colour, "marker": _MARKERS[rank % len(_MARKERS)], "linestyle": line, "zorder": 3}
    for rank, (line, colour) in enumerate(itertools.product(["-", "--"], _COLOURS))
]
_OF_A_BASELINE: dict[str, Any] = {"color": INK, "marker": "X", "zorder": 4}
_GREY: dict[str, Any] = {"color": FAINT, "marker": ".", "zorder": 2}
_HEIGHT = 3.5

Palette = Mapping[str, dict[str, Any]]
_Looks = list[tuple[ArmSummary, dict[str, Any]]]


def stream_figure(section: SectionSummary, palette: Palette) -> Figure | None:
    looks = _looks(section, palette)
    curves = [(curve, look) for arm, look in looks if (curve := learning_curve(arm))]
    if not curves:
        return None
    figure, width = _with_legend(looks)
    axes = add_axes(figure, 0.65, 0.55, width - 0.65, _HEIGHT - 0.7)
    for curve, look in curves:
        points = [point.times(section.metric.scale) for point in curve.values()]
        task_ends = [index for index, position in enumerate(curve) if position.is_integer()]
        axes.plot(list(curve), [point.mean for point in points], markevery=task_ends, lw=1.4, markersize=4, **look)
        if look is not _GREY:
            _band(axes, list(curve), points, look["color"], most=100 if section.metric.is_share else math.inf)
    measured = "Loss on the tasks seen so far" if section.metric.is_loss else "Accuracy on the tasks seen so far, %"
    axes.set(xlabel="Tasks learnt", ylabel=measured)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    return figure


def compute_figure(section: SectionSummary, palette: Palette) -> Figure | None:
    looks = _looks(section, palette)
    if not looks:
        return None
    figure, width = _with_legend(looks, lines=False)
    metric = _final(section)
    # Merit is the metric with its sign turned, if need be, so that higher is better.
    merits = [arm.estimates[metric.name].times(metric.sign * metric.scale) for arm, _ in looks]
    low, high = scale_without_collapses(merits, including=merits[0].mean, gap=0.05 * metric.scale)
    collapsed = [merit.mean for merit in merits if merit.mean < low]
    # Each band is a height and a range of merit. Strategies far worse than the rest go in a second band, past a break.
    bands = [(_HEIGHT - 0.7, (low, high))]
    if collapsed:
        padding = min(max(0.25 * (collapsed[0] - collapsed[-1]), 0.03 * metric.scale), low - collapsed[0])
        bands = [(0.7, (collapsed[-1] - padding, collapsed[0] + padding)), (_HEIGHT - 1.6, (low, high))][:: metric.sign]
    panel = (width - 0.95) / 2
    for column, (cost, scale, unit) in enumerate([("flops", 1e-9, "GFLOPs"), ("train_s", 1, "Seconds")]):
        for band, (height, limits) in enumerate(bands):
            bottom = 0.55 + band * (bands[0][0] + 0.2)
            axes = add_axes(figure, 0.65 + column * (panel + 0.3), bottom, panel, height)
            axes.set_label(BREAK if band else "")
            costs = [arm.estimates[cost].mean * scale for arm, _ in looks]
            _against_cost(axes, looks, metric, costs, sorted(metric.sign * limit for limit in limits))
            axes.locator_params(axis="y", nbins=round(3 * height), steps=[1, 2, 5, 10])
            axes.tick_params(labelleft=column == 0, labelbottom=band == 0, bottom=band == 0)
            axes.spines["bottom"].set_visible(band == 0)
            if band == 0:
                axes.set_xlabel(f"{unit}, log scale" if axes.get_xscale() == "log" else unit)
    label = metric.words[0].upper() + metric.words[1:] + ", %" * metric.is_share
    figure.text(0.015, 0.55, label, rotation=90, va="center", color=MUTED)
    return figure


def tradeoff_figure(section: SectionSummary, palette: Palette) -> Figure | None:
    """Old loss against new loss. A line joins the arms that differ in replay share but have the same strategy."""
    looks = [(arm, look) for arm, look in _looks(section, palette) if "old_loss" in arm.estimates]
    if not looks:
        return None
    figure, width = _with_legend(looks, lines=False)
    axes = add_axes(figure, 0.65, 0.55, width - 0.75, _HEIGHT - 0.7)
    lines: dict[str, list[tuple[float, float, float]]] = {}
    for arm, look in looks:
        new, old, spec = arm.estimates["new_loss"], arm.estimates["old_loss"], arm.runs[0]["spec"]
        axes.plot(new.mean, old.mean, markersize=7, clip_on=False, **look)
        across, up = (_paired_margin(arm, section.baseline, name) for name in ("new_loss", "old_loss"))
        _bar(axes, [new.mean - across, new.mean + across], [old.mean] * 2, look)
        _bar(axes, [new.mean] * 2, [old.mean - up, old.mean + up], look)
        if isinstance(share := spec.get("replay_share"), int | float):
            lines.setdefault(spec["select"] or "random", []).append((share, new.mean, old.mean))
    for points in lines.values():
        axes.plot(*list(zip(*sorted(points), strict=True))[1:], color=MUTED, linewidth=1, zorder=1)
    if section.baseline and (matrix := mean_matrix(section.baseline)) is not None:
        axes.axhline(before := matrix[-2, :-1].mean(), color=MUTED, linewidth=0.8, linestyle=":")
        edge = axes.get_yaxis_transform()
        axes.text(1, before, "before the last task", transform=edge, ha="right", va="bottom", color=MUTED, size=8)
    axes.set(xlabel="New loss: the last task (lower is better)", ylabel="Old loss: earlier tasks (lower is better)")
    axes.set(xlim=np.maximum(axes.get_xlim(), 0), ylim=np.maximum(axes.get_ylim(), 0))
    axes.grid()
    return figure


def sweep_figure(sections: Sequence[SectionSummary], palette: Palette) -> Figure | None:
    """The metric at each value of a sweep. Values need not be numbers, so they are evenly spaced in their order."""
    sweeps, metric = [section.sweep for section in sections if section.sweep], sections[0].metric
    looks = _looks(
        max(reversed(sections), key=lambda section: sum(bool(arm.finished) for arm in section.arms)), palette
    )
    if not sweeps or not looks:
        return None
    figure, width = _with_legend(looks)
    axes = add_axes(figure, 0.65, 0.55, width - 0.75, _HEIGHT - 0.7)
    for rank, (named, look) in enumerate(looks):
        shift = 0.12 * ((rank + 0.5) / len(looks) - 0.5)  # So that bars do not hide one another.
        found = {
            position + shift: arm.estimates[metric.name].times(metric.scale)
            for position, section in enumerate(sections)
            for arm in section.arms
            if arm.label == named.label and arm.finished
        }
        axes.plot(list(found), [level.mean for level in found.values()], linewidth=1.4, markersize=5, **look)
        for position, level in found.items():
            _bar(axes, [position] * 2, [level.low, level.high], look)
    axes.set_xticks(range(len(sweeps)), [shortened(sweep.value, 16) for sweep in sweeps])
    label = f"{metric.heading} {metric.averaged}".strip() + " (lower is better)" * metric.is_loss
    axes.set(xlabel=sweeps[0].setting, ylabel=label)
    axes.grid(axis="y")
    return figure


def _band(axes: Axes, positions: list[float], points: list[Estimate], colour: str, most: float) -> None:
    """Shades the points' intervals, as far as such a figure can reach. An unbounded interval leaves a gap."""
    if any(is_bounded := [math.isfinite(point.margin) for point in points]):
        low, high = np.clip([[point.low for point in points], [point.high for point in points]], 0, most)
        axes.fill_between(positions, low, high, where=is_bounded, color=colour, alpha=0.13, lw=0, label=INTERVAL)


def _bar(axes: Axes, across: Sequence[float], up: Sequence[float], look: dict[str, Any]) -> None:
    if np.isfinite([across, up]).all():
        axes.plot(across, up, color=look["color"], linewidth=1, alpha=0.5, label=INTERVAL)


def _paired_margin(arm: ArmSummary, baseline: ArmSummary | None, name: str) -> float:
    """Test items differ far more in loss than arms do, so unpaired intervals would hide every difference."""
    found = difference(arm, baseline, name, shared_seeds(arm, baseline)) if baseline and arm is not baseline else None
    return found.margin if found else math.inf


def _final(section: SectionSummary) -> Metric:
    """The metric by which charts rank arms: the final accuracy or loss, or the verdicts' estimate of it."""
    return section.metric if section.metric.estimates_final else metric_for(None, section.metric.is_loss)


def _against_cost(axes: Axes, looks: _Looks, metric: Metric, costs: list[float], limits: list[float]) -> None:
    for (arm, look), spent in zip(looks, costs, strict=True):
        level = arm.estimates[metric.name].times(metric.scale)
        if not limits[0] <= level.mean <= limits[1]:
            continue
        _bar(axes, [spent] * 2, [level.low, level.high], look)
        axes.plot(spent, level.mean, markersize=6, clip_on=False, **look)
    if 0 < 10 * min(costs) < max(costs):
        axes.set(xscale="log", xlim=(min(costs) / 1.4, max(costs) * 1.4))
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if max(costs) > 300 * min(costs) else (1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set_xlim(0, 1.1 * max(costs) or 1)
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set_ylim(max(limits[0], 0), min(limits[1], 100 if metric.is_share else math.inf))
    axes.grid(axis="y")


def palette_of(sections: Sequence[SectionSummary]) -> Palette:
    """One look for each label in the whole report. Labels that share no section may share a look.

    If there are more arms than looks, the worst arms are grey.
    """
    palette: dict[str, dict[str, Any]] = {}
    labels = [{arm.label for arm in section.arms} for section in sections]
    for section in sections:
        for arm in sorted(_ranked(section), key=lambda arm: arm is not section.baseline):
            beside = {label for shown in labels if arm.label in shown for label in shown}
            taken = [palette[label] for label in beside & palette.keys()]
            looks = [_OF_A_BASELINE] * (arm is section.baseline) + _NAMED
            palette.setdefault(arm.label, next((look for look in looks if look not in taken), _GREY))
    return palette


def _ranked(section: SectionSummary) -> list[ArmSummary]:
    """From best to worst."""
    metric = _final(section)
    arms = [arm for arm in section.arms if metric.name in arm.estimates and not section.metric.is_users]
    return sorted(arms, key=lambda arm: -metric.sign * arm.estimates[metric.name].mean)


def _looks(section: SectionSummary, palette: Palette) -> _Looks:
    return [(arm, palette[arm.label]) for arm in _ranked(section)]


def _legend_label(arm: ArmSummary) -> str:
    return f"{shortened(arm.label, 24)} ({lost_runs(arm)})" if lost_runs(arm) else shortened(arm.label)


def _with_legend(looks: _Looks, lines: bool = True) -> tuple[Figure, float]:
    """A figure with the legend at its right edge, and the width that is left."""
    entries = [(_legend_label(arm), look) for arm, look in looks if look["color"] != FAINT]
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
