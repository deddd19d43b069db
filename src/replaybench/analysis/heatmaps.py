"""Matrices of accuracy or loss, and replay shares. A figure's tiles share one set of axes, which are slow to make."""

import math
import textwrap
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from replaybench.analysis.arms import mean_matrix, replay_shares
from replaybench.analysis.drawing import INK, MUTED, WIDTH, add_axes, blank_figure, shortened, text_width
from replaybench.analysis.measures import Array
from replaybench.analysis.summary import SectionSummary

_SHADES = LinearSegmentedColormap.from_list("shades", ["#f4f7fb", "#a9cbe6", "#3d86bd", "#0b3c6b"])
_MOST_NUMBERS = 500
_ROW = 0.25

_Box = tuple[float, float, float, float]  # left, top, width and height, in inches from the top left


def matrices_figure(section: SectionSummary) -> Figure | None:
    matrices = [(arm.label, matrix) for arm in section.arms if (matrix := mean_matrix(arm)) is not None]
    if not matrices:
        return None
    columns = 4 if len(matrices) <= 4 or len(matrices) in (7, 8) else 5
    pitch = (WIDTH - 0.35) / columns
    side, row_height = pitch - 0.35, pitch + 0.3
    rows = math.ceil(len(matrices) / columns)
    figure, canvas = _canvas(rows * row_height + 0.5)
    cells = sum(matrix.size for _, matrix in matrices)
    limits, style, meaning = (0.0, 100.0), ".0f", "% accuracy"
    if section.metric.is_loss:
        every = np.concatenate([matrix.ravel() for _, matrix in matrices])
        limits, meaning = (every.min(), every.max()), f" {shortened(section.loss_words, 70)}; lighter is better"
        style = ".2f" if 0.1 < limits[1] < 10 else ".2g"
    for index, (label, matrix) in enumerate(matrices):
        left, top = 0.55 + pitch * (index % columns), 0.4 + row_height * (index // columns)
        tasks = len(matrix)
        numbered = tasks <= (5 if section.metric.is_loss else 7) and cells <= _MOST_NUMBERS
        _shade(canvas, section.metric.scale * matrix, (left, top, side, side), limits, style * numbered)
        title = textwrap.fill(shortened(label), int(pitch * 13), max_lines=2, placeholder="…")
        canvas.text(left + side / 2, top - 0.05, title, ha="center", va="bottom", size=8.5)
        for task in range(tasks) if tasks <= 7 and len(matrices) <= 15 else sorted({0, tasks - 1}):
            middle = side * (task + 0.5) / tasks
            canvas.text(left + middle, top + side + 0.14, str(task + 1), ha="center", size=7, color=MUTED)
            if index % columns == 0:
                canvas.text(left - 0.06, top + middle, str(task + 1), ha="right", va="center", size=7, color=MUTED)
        if index % columns == 0:
            canvas.text(0.2, top + side / 2, "After task", rotation=90, ha="center", va="center", size=8, color=MUTED)
        if index // columns == rows - 1:
            canvas.text(left + side / 2, top + side + 0.31, "Tested on task", ha="center", size=8, color=MUTED)
    _key(canvas, 0.55, rows * row_height + 0.25, limits, meaning)
    return figure


def shares_figure(section: SectionSummary, by: Literal["by_class", "by_age"]) -> Figure | None:
    title = "Tasks since the item arrived" if by == "by_age" else "Task" if section.metric.is_loss else "Class"
    arms = [(shortened(arm.label), by_name) for arm in section.arms if (by_name := replay_shares(arm, by))]
    names = list(dict.fromkeys(name for _, by_name in arms for name in by_name))
    if len(names) < 2:
        return None
    shares = 100 * np.array([[by_name.get(name, 0.0) for name in names] for _, by_name in arms])
    names = [shortened(name, 20) for name in names]
    left = max(text_width(label for label, _ in arms), 0.5) + 0.25
    cell = min(1.5, (WIDTH - left - 0.15) / len(names))
    upright = text_width(names, 8) < cell
    top, height = 0.35 + (0.12 if upright else text_width(names, 8)), _ROW * len(arms)
    figure, canvas = _canvas(top + height + 0.45)
    numbered = cell >= 0.3 and shares.size <= _MOST_NUMBERS
    highest = math.ceil(10 * shares.max()) / 10
    _shade(canvas, shares, (left, top, cell * len(names), height), (0, highest), ".1f" if numbered else "")
    for row, (label, _) in enumerate(arms):
        canvas.text(left - 0.1, top + _ROW * (row + 0.5), label, ha="right", va="center")
    for column in range(0, len(names), math.ceil(0.135 / cell)):
        place, turn = left + cell * (column + 0.5), 0 if upright else 90
        canvas.text(place, top - 0.05, names[column], ha="center", va="bottom", rotation=turn, size=8, color=MUTED)
    canvas.text(left + cell * len(names) / 2, 0.17, title, ha="center", color=MUTED)
    _key(canvas, left, top + height + 0.18, (0, highest), "% of the strategy's replays")
    return figure


def _canvas(height: float) -> tuple[Figure, Axes]:
    figure = blank_figure(height)
    canvas = add_axes(figure, 0, 0, WIDTH, height)
    canvas.set(xlim=(0, WIDTH), ylim=(height, 0))
    canvas.set_axis_off()
    return figure, canvas


def _shade(canvas: Axes, values: Array, box: _Box, limits: tuple[float, float], number_style: str = "") -> None:
    (left, top, width, height), (lowest, highest) = box, limits
    extent = (left, left + width, top + height, top)
    canvas.imshow(values, _SHADES, vmin=lowest, vmax=highest, extent=extent, aspect="auto", interpolation="none")
    if number_style:
        rows, columns = values.shape
        for (row, column), value in np.ndenumerate(values):
            x, y = left + width * (column + 0.5) / columns, top + height * (row + 0.5) / rows
            colour = "white" if value - lowest > 0.58 * (highest - lowest) else INK
            canvas.text(x, y, format(value, number_style), ha="center", va="center", size=7, color=colour)


def _key(canvas: Axes, left: float, top: float, limits: tuple[float, float], meaning: str) -> None:
    canvas.text(left + 0.07, top + 0.05, f"{limits[0]:.3g}", ha="right", va="center", size=8, color=MUTED)
    _shade(canvas, np.linspace(*limits, 64)[None], (left + 0.13, top, 1.2, 0.1), limits)
    canvas.text(left + 1.4, top + 0.05, f"{limits[1]:.3g}{meaning}", va="center", size=8, color=MUTED)
