"""What a data set was understood to be."""

import io

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from replaybench.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from replaybench.data.scenarios import Task
from replaybench.pictures import sheet_png

_MOST_ROWS, _COLUMNS, _TILE = 40, 12, 56


def overview(dataset: Dataset) -> str:
    shape = dataset.x.shape[1:]
    what = f"vectors of {shape[0]:,} features"
    if dataset.kind == "images":
        what = f"{'grey' if shape[0] == 1 else 'colour'} images of {shape[2]}x{shape[1]}"
    elif dataset.kind == "puzzles":
        what = f"puzzles with {shape[0]} panels of {shape[2]}x{shape[1]}"
    classes = "" if dataset.kind == "puzzles" else f" in {len(dataset.class_names):,} classes"
    return f"{dataset.name}: {len(dataset.y):,} {what}{classes}; shape {shape}; checksum {dataset.checksum[:12]}"


def class_rows(dataset: Dataset) -> list[list[str]]:
    names = dataset.class_names
    counts = [np.bincount(dataset.y[dataset.part == part], minlength=len(names)) for part in (TRAIN, VALIDATION, TEST)]
    return [[name, *(f"{count[label]:,}" for count in counts)] for label, name in enumerate(names)]


def task_rows(tasks: list[Task]) -> list[list[str]]:
    return [
        [
            f"{number}: {task.name}",
            *(f"{len(rows):,}" for rows in (task.classes, task.train, task.validation, task.test)),
        ]
        for number, task in enumerate(tasks, start=1)
    ]


def contact_sheet(dataset: Dataset, tasks: list[Task]) -> bytes:
    """A labelled row of training samples for each class, or for each task and level where the set has those."""
    groups = _groups(dataset, tasks)
    is_puzzle = dataset.kind == "puzzles"
    columns, height = (5, 216) if is_puzzle else (_COLUMNS, _TILE)
    strips: list[tuple[str, Image.Image]] = []
    for name, rows in groups[:_MOST_ROWS]:
        strip: Image.Image = Image.open(
            io.BytesIO(sheet_png(dataset.take(rows[:columns])[None], gap=8 if is_puzzle else 1))
        )
        smooth = Image.Resampling.LANCZOS if strip.height > height or is_puzzle else Image.Resampling.NEAREST
        strips.append((name[:32], strip.resize((max(1, strip.width * height // strip.height), height), smooth)))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    margin = 16 + max(int(font.getlength(" ".join(name.split()))) for name, _ in strips)
    sheet = Image.new("RGB", (margin + max(strip.width for _, strip in strips), height * len(strips) + 24), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (name, strip) in enumerate(strips):
        pen.text((8, (number + 0.5) * height), " ".join(name.split()), "black", font, anchor="lm")
        sheet.paste(strip, (margin, number * height))
    if len(groups) > _MOST_ROWS:
        pen.text((8, sheet.height - 12), f"and {len(groups) - _MOST_ROWS} more", "black", font, anchor="lm")
    sheet.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _groups(dataset: Dataset, tasks: list[Task]) -> list[tuple[str, np.ndarray]]:
    if dataset.level is not None:
        return [
            (f"{task.name}, level {level + 1}", task.train[dataset.level[task.train] == level])
            for task in tasks
            for level in np.unique(dataset.level[task.train])
        ]
    if dataset.kind == "puzzles":
        return [(task.name, task.train) for task in tasks]
    rows = np.concatenate([task.train for task in tasks])
    return [(dataset.class_names[label], rows[dataset.y[rows] == label]) for label in np.unique(dataset.y[rows])]
