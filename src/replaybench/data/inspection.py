"""What a data set was understood to be."""

import io

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from replaybench.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from replaybench.data.scenarios import Task
from replaybench.pictures import sheet_png
from replaybench.targets import TARGETS

_MOST_ROWS, _COLUMNS, _TILE = 40, 12, 56
_MOST_LISTED = 200


def overview(dataset: Dataset) -> str:
    shape = dataset.x.shape[1:]
    what = "texts"
    if dataset.kind == "features":
        what = f"vectors of {shape[0]:,} features"
    elif dataset.kind == "tokens":
        what = f"sequences of up to {shape[0]:,} tokens"
    elif dataset.kind == "images":
        what = f"{'grey' if shape[0] == 1 else 'colour'} images of {shape[2]}x{shape[1]}"
    elif dataset.kind == "puzzles":
        what = f"puzzles with {shape[0]} panels of {shape[2]}x{shape[1]}"
    if dataset.target != "class":
        what += f" for {dataset.target}"
    elif dataset.kind != "puzzles":
        what += f" in {len(dataset.class_names):,} classes"
    what += f"; shape {shape}" if shape else ""
    what += "" if dataset.groups is None else f"; {len(np.unique(dataset.groups)):,} groups"
    return f"{dataset.name}: {len(dataset.y):,} {what}; checksum {dataset.checksum[:12]}"


def target_rows(dataset: Dataset) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each class, label or quantity."""
    header, names, targets = ["Class", "Train", "Validation", "Test"], dataset.class_names, dataset.targets
    parts = [dataset.part == part for part in (TRAIN, VALIDATION, TEST)]
    if targets is None:
        figures, form = [np.bincount(dataset.y[rows], minlength=len(names)) for rows in parts], ","
    elif TARGETS[dataset.target].has_tags:
        header[0], names = "Label", dataset.target_names
        figures, form = [np.count_nonzero(targets[rows], axis=0) for rows in parts], ","
    else:
        header, names = ["Target, in training", "Mean", "Deviation", "Least", "Most"], dataset.target_names
        train = targets[parts[0]].astype(np.float64)
        figures, form = [train.mean(axis=0), train.std(axis=0), train.min(axis=0), train.max(axis=0)], ".6g"
    rows = [[name, *(format(column[i], form) for column in figures)] for i, name in enumerate(names[:_MOST_LISTED])]
    rest = [f"and {len(names) - _MOST_LISTED:,} more", *[""] * len(figures)]
    return header, rows + [rest] * (len(names) > _MOST_LISTED)


def text_rows(dataset: Dataset, tasks: list[Task]) -> list[list[str]]:
    """The first training text of each task."""
    texts = [(task.train[0], " ".join(dataset.x[task.train[0]].decode().split())) for task in tasks[:_MOST_ROWS]]
    return [[dataset.class_names[dataset.y[row]], text[:77] + "..." * (len(text) > 77)] for row, text in texts]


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
        rows = rows if dataset.task is None else rows[:: max(1, len(rows) // columns)]  # So that every task shows.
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
    rows = rows[np.argsort(dataset.y[rows], kind="stable")]
    labels, starts = np.unique(dataset.y[rows], return_index=True)
    return [
        (dataset.class_names[label], group) for label, group in zip(labels, np.split(rows, starts[1:]), strict=True)
    ]
