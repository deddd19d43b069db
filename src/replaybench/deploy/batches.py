"""A data set's samples as `IncrementalClassifier` takes them."""

import os
from collections.abc import Iterator
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from replaybench.data import sources
from replaybench.data.dataset import TEST, Dataset, ReadOptions
from replaybench.data.originals import Originals
from replaybench.errors import ReplayBenchError, check_name, check_type
from replaybench.spec import checked

READING = tuple(field.name for field in fields(ReadOptions) if field.name != "target")
_ROWS = 4096
_IMAGES = 64  # Photos may be large.
_LEAST_SIDE = 1024  # A larger JPEG is decoded smaller. That is still over twice what encoders take.


def labelled_batches(data: Any, *, test: bool = False, **settings: Any) -> Iterator[tuple[Any, list[str]]]:
    """Reads the data as `replaybench.run` does, and gives its texts, images or rows with their classes' names.

    Args:
        data: As for `replaybench.run`.
        test: Give the test part, in place of all the other samples.
        **settings: Those that say how to read the data, such as `root` and `label_column`.
    """
    check_type("test", test, bool, "True or False")
    for name in settings:
        check_name("setting", name, READING)
    if isinstance(root := settings.get("root"), os.PathLike):
        settings["root"] = os.fspath(root)
    options = ReadOptions(**checked(settings))
    dataset = sources.load(data, options)
    if dataset.kind == "puzzles":
        raise ReplayBenchError(f"{dataset.name} holds puzzles, which have no classes to learn")
    rows = np.flatnonzero((dataset.part == TEST) == test)
    size = _IMAGES if dataset.kind == "images" else _ROWS
    with Originals(dataset, data, options) as originals:
        is_shrunk = dataset.kind == "images" and originals.full_size
        images = originals.images(rows, _LEAST_SIDE) if is_shrunk else None
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            samples = _stored(dataset, some) if images is None else list(islice(images, len(some)))
            yield samples, [dataset.class_names[label] for label in dataset.y[some]]


def _stored(dataset: Dataset, rows: np.ndarray) -> Any:
    samples = dataset.take(rows)
    if dataset.kind == "text":
        return [text.decode() for text in samples]
    return list(samples.transpose(0, 2, 3, 1)) if dataset.kind == "images" else samples
