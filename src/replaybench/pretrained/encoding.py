"""`--encoder`: a data set as the features of a frozen network, computed once."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from replaybench.data.cache import Store, cache_folder, cached
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.errors import ReplayBenchError
from replaybench.pretrained.backbones import ImageFeatures, SentenceRecipe, TextFeatures, recipe_of
from replaybench.pretrained.hub import Pretrained
from replaybench.pretrained.loading import quietly, refuse_other_input
from replaybench.pretrained.tokens import tokenized
from replaybench.randomness import Streams

_VERSION = 1  # Raise this when the same model gives other features.
_BATCH = 32
_IMAGES_ON_CPU = 4  # More are slower: their activations take fresh pages from the system each time.
_BLOCK = 4096

Encode = Callable[[np.ndarray], np.ndarray]


def encoded(
    source: Dataset, pretrained: Pretrained, per_class: int | None, max_tokens: int | None, device: str
) -> Dataset:
    recipe = recipe_of(pretrained) if source.kind == "text" else SentenceRecipe()
    if recipe.other_stages:
        raise ReplayBenchError(
            f"{pretrained.name}: its {recipe.other_stages[0]} stage is not supported; choose another encoder"
        )
    if source.kind == "text":
        source = tokenized(source, pretrained, max_tokens, recipe.max_tokens)
    rows = _kept_rows(source, per_class)
    # Not of the features themselves, whose last bits differ between machines.
    described = repr((_VERSION, source.checksum, pretrained.revision, astuple(recipe))).encode()
    checksum = hashlib.sha256(described + rows.astype("<i8").tobytes()).hexdigest()
    identity = ("features", source.name, checksum)
    unfinished = cache_folder() / "encoding" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.bin"

    def build(store: Store) -> Dataset:
        encode, notes = _encoder(source, pretrained, recipe.normalises, device)
        order = np.arange(len(rows))
        if source.kind == "tokens":  # A batch is as wide as its longest text.
            order = np.argsort(-(source.take(rows) >= 0).sum(1), kind="stable")
        features, places = _carried_on(unfinished, rows[order], encode, source.name), np.argsort(order)
        x = store(features[places[start : start + _BLOCK]] for start in range(0, len(rows), _BLOCK))
        columns = {name: getattr(source, name) for name in ("y", "part", "task", "level", "targets")}
        columns = {name: column[rows] for name, column in columns.items() if column is not None}
        return replace(source, kind="features", x=x, notes=notes, checksum=checksum, **columns)

    dataset = cached(identity, [], build)
    unfinished.unlink(missing_ok=True)
    subset = (f"per_class keeps {len(rows):,} of {len(source.y):,} samples",) if len(rows) < len(source.y) else ()
    return replace(dataset, notes=source.notes + subset + dataset.notes)


def _kept_rows(source: Dataset, per_class: int | None) -> np.ndarray:
    """The same for every seed, and a part of what a larger count keeps. Each task keeps its own share of a class."""
    if per_class is None:
        return np.arange(len(source.y))
    groups = source.part.astype(np.int64) * len(source.class_names) + source.y
    if source.task is not None:
        groups = groups * len(source.task_names) + source.task
    # Raw bits, because NumPy may change how it shuffles between versions.
    order = np.lexsort((Streams(0).at("per class").bit_generator.random_raw(len(groups)), groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return np.sort(order[ranks < per_class])


def _encoder(source: Dataset, pretrained: Pretrained, normalises: bool, device: str) -> tuple[Encode, tuple[str, ...]]:
    network: torch.nn.Module
    notes: tuple[str, ...] = ()
    if source.kind == "images":
        refuse_other_input(pretrained, "images")
        network = ImageFeatures(pretrained, source.x.shape[1:])
        (height, width), size = source.x.shape[2:], network.preprocessing.size
        if height < size[0]:
            notes = (f"the encoder enlarges these images from {width}x{height} to {size[1]}x{size[0]}",)
    else:
        network = TextFeatures(pretrained)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    at_once = _IMAGES_ON_CPU if (source.kind, device) == ("images", "cpu") else _BATCH
    with quietly(pretrained, f"run on device {device}"):
        network.to(device).eval()

    def encode(rows: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(source.take(rows)).to(device)
        if source.kind == "images":
            x = x / 127.5 - 1 if x.shape[1] == 3 else x / 255
        with quietly(pretrained, f"encode {source.name}"), torch.no_grad():
            features = torch.cat([network(own) for own in x.split(at_once)])
        features = functional.normalize(features) if normalises else features
        if not features.isfinite().all():
            raise ReplayBenchError(f"{pretrained.name}: gives features that are not finite; choose another encoder")
        return features.float().cpu().numpy()

    return encode, notes


def _carried_on(path: Path, rows: np.ndarray, encode: Encode, name: str) -> np.ndarray:
    """The rows' features. They are appended to a file, whose whole batches a later attempt keeps."""
    width = encode(rows[:1]).shape[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        done = file.tell() // (4 * width * _BATCH) * _BATCH
        file.truncate(4 * width * done)
        starts = range(done, len(rows), _BATCH)
        for start in with_progress(starts, f"Encoding {name}" + (f", from sample {done:,} on" if done else "")):
            file.write(encode(rows[start : start + _BATCH]).tobytes())
            file.flush()
            os.fsync(file.fileno())
    return np.memmap(path, np.float32, "r", shape=(len(rows), width))
