"""Tiny data sets, and short cuts for training on them through public names alone."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import replaybench


def _images(per_class, channels, seed):
    rng = np.random.default_rng(seed)
    patterns = np.random.default_rng(0).integers(0, 200, (6, channels, 8, 8))
    y = np.repeat(np.arange(6), per_class)
    return (patterns[y] + rng.integers(0, 56, (len(y), channels, 8, 8))).astype(np.uint8), y


GREY = {"train": _images(15, 1, 1), "test": _images(5, 1, 2)}
COLOUR = {"train": _images(15, 3, 1), "test": _images(5, 3, 2)}
_X = np.random.default_rng(0).normal(size=(240, 4)).astype(np.float32)
_SITE = np.arange(240) % 3
_X[:, 3] = 3 * _SITE
REGRESSION = _X, 50 + 10 * _X[np.arange(240), _SITE], _SITE  # Each task's target follows another column.
PUZZLES = {"data": "raven-generated", "per_configuration": 10, "image_size": 20, "tasks": 3}


def noisy_net(input_shape, n_classes):
    """Has what makes exactness hard: batch norm and dropout."""
    from torch import nn

    layers = [nn.Flatten(), nn.Linear(int(np.prod(input_shape)), 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(16, n_classes))


def result_of(**settings):
    return replaybench.run(**{"data": GREY, "device": "cpu"} | settings)


def saved(**settings):
    """A run's result, its FLOPs, and the weights that it saves."""
    with tempfile.TemporaryDirectory() as out:
        result = result_of(out=out, save_model=True, **settings)
        weights = torch.load(Path(out, result["files"]["model.pt"]))
    return SimpleNamespace(result=result, flops=result["cost"]["flops"], weights=weights)


class _Recording(replaybench.Method):
    """Plain replay that writes down its rows. A run trains a copy of it, so they go to a file."""

    def __init__(self, log=""):
        self.log = log

    def begin_task(self, task):
        if task.number == 0:  # What was written before comes from the trial that precedes a run.
            Path(self.log).write_text("")

    def apply(self, step):
        self._write([step.new.rows.tolist(), [batch.rows.tolist() for batch in step.replay()]])
        super().apply(step)

    def end_task(self, task):
        if task.is_last:
            self._write([row for batch in task.stored(100) for row in batch.rows.tolist()])

    def _write(self, value):
        with Path(self.log).open("a") as file:
            print(json.dumps(value), file=file)


def recorded(**settings):
    """A run's result, each update's new rows with a list of its replayed ones, and the rows stored at the end."""
    with tempfile.TemporaryDirectory() as folder:
        result = result_of(method=_Recording, log=f"{folder}/rows", **settings)
        *steps, stored = map(json.loads, Path(folder, "rows").read_text().splitlines())
    return SimpleNamespace(result=result, steps=steps, stored=stored)
