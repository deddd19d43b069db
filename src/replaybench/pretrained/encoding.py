"""`--encoder`: a data set as the features of a frozen network, computed once."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from itertools import islice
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
from replaybench.pretrained.images import FramedImages
from replaybench.pretrained.loading import quietly, refuse_other_input
from replaybench.randomness import Streams

_VERSION = 1  # Raise this when the same model gives other features. Saved classifiers then need a migration too.
_BATCH = 32
_IMAGES_ON_CPU = 4  # More are slower: their activations take fresh pages from the system each time.
_BLOCK = 4096


def encoded(
    source: Dataset, pretrained: Pretrained, per_class: int | None, device: str, framed: FramedImages | None = None
) -> Dataset:
    """The source holds tokens or images. If `framed` is given, its images are encoded instead, and not stored."""
    recipe = _supported_recipe(pretrained) if source.kind == "tokens" else SentenceRecipe()
    rows = _kept_rows(source, per_class)
    # The checksum describes what was encoded and how, because the features' last bits differ between machines.
    described = repr((_VERSION, (framed or source).checksum, pretrained.revision, astuple(recipe))).encode()
    checksum = hashlib.sha256(described + rows.astype("<i8").tobytes()).hexdigest()
    identity = ("features", source.name, checksum)
    unfinished = cache_folder() / "encoding" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.bin"

    def build(store: Store) -> Dataset:
        shape = framed.shape if framed else source.x.shape[1:]
        encode = Encoder(pretrained, shape if source.kind == "images" else None, device)
        order = np.arange(len(rows))
        if source.kind == "tokens":  # Texts of like length go together, since a batch is padded to its longest.
            lengths = [(tokens >= 0).sum(1) for tokens in _batches(source, None, rows)]
            order = np.argsort(-np.concatenate(lengths), kind="stable")

        def features_of(rows: np.ndarray) -> Iterator[np.ndarray]:
            return map(encode, _batches(source, framed, rows))

        features, places = _carried_on(unfinished, rows[order], features_of, source.name), np.argsort(order)
        x = store(features[places[start : start + _BLOCK]] for start in range(0, len(rows), _BLOCK))
        columns = {name: getattr(source, name) for name in ("y", "part", "task", "level", "targets", "groups")}
        columns = {name: column[rows] for name, column in columns.items() if column is not None}
        return replace(source, kind="features", x=x, notes=encode.notes, checksum=checksum, **columns)

    dataset = cached(identity, [], build)
    unfinished.unlink(missing_ok=True)
    subset = (f"per_class keeps {len(rows):,} of {len(source.y):,} samples",) if len(rows) < len(source.y) else ()
    return replace(dataset, notes=(framed.source_notes if framed else source.notes) + subset + dataset.notes)


def _batches(source: Dataset, framed: FramedImages | None, rows: np.ndarray) -> Iterator[np.ndarray]:
    starts = range(0, len(rows), _BATCH)
    if framed is None:
        return (source.take(rows[start : start + _BATCH]) for start in starts)
    images = framed.blocks(rows)
    return (np.concatenate(list(islice(images, _BATCH))) for _ in starts)


def _kept_rows(source: Dataset, per_class: int | None) -> np.ndarray:
    """Up to `per_class` rows of each class in each part and task. They ignore the seed; a larger count adds rows."""
    if per_class is None:
        return np.arange(len(source.y))
    cells = source.part.astype(np.int64) * len(source.class_names) + source.y
    if source.task is not None:
        cells = cells * len(source.task_names) + source.task
    # Raw bits, because NumPy may change how it shuffles between versions.
    order = np.lexsort((Streams(0).at("per class").bit_generator.random_raw(len(cells)), cells))
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    return np.sort(order[ranks < per_class])


class Encoder:
    """A frozen network on its device. It takes rows of tokens or, if it is given their shape, uint8 images."""

    def __init__(self, pretrained: Pretrained, image_shape: tuple[int, ...] | None, device: str) -> None:
        self._pretrained, self._takes_images = pretrained, image_shape is not None
        self._network: torch.nn.Module
        self.notes: tuple[str, ...] = ()
        if image_shape is None:
            self._normalises = _supported_recipe(pretrained).normalises
            self._network = TextFeatures(pretrained)
        else:
            refuse_other_input(pretrained, "images")
            self._normalises = False
            self._network = ImageFeatures(pretrained, image_shape)
            (height, width), size = image_shape[1:], self._network.preprocessing.size
            if height < size[0]:
                self.notes = (f"the encoder enlarges these images from {width}x{height} to {size[1]}x{size[0]}",)
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        self._device = device
        self._at_once = _IMAGES_ON_CPU if self._takes_images and device == "cpu" else _BATCH
        with quietly(pretrained, f"run on device {device}"):
            self._network.to(device).eval()

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(samples).to(self._device)
        if self._takes_images:
            x = x / 127.5 - 1 if x.shape[1] == 3 else x / 255
        with quietly(self._pretrained, "encode these samples"), torch.no_grad():
            features = torch.cat([self._network(few) for few in x.split(self._at_once)])
        features = functional.normalize(features) if self._normalises else features
        if not features.isfinite().all():
            name = self._pretrained.name
            raise ReplayBenchError(f"{name}: gives features that are not finite; choose another encoder")
        return features.float().cpu().numpy()


def _supported_recipe(pretrained: Pretrained) -> SentenceRecipe:
    if (recipe := recipe_of(pretrained)).other_stages:
        raise ReplayBenchError(
            f"{pretrained.name}: its {recipe.other_stages[0]} stage is not supported; choose another encoder"
        )
    return recipe


def _carried_on(
    path: Path, rows: np.ndarray, features_of: Callable[[np.ndarray], Iterator[np.ndarray]], name: str
) -> np.ndarray:
    """The rows' features. They are appended to a file, so that an interrupted encoding resumes at its last batch."""
    width = next(features_of(rows[:1])).shape[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        done = file.tell() // (4 * width * _BATCH) * _BATCH
        file.truncate(4 * width * done)
        doing = f"Encoding {name}" + (f", from sample {done:,} on" if done else "")
        for features in with_progress(features_of(rows[done:]), doing, len(range(done, len(rows), _BATCH))):
            file.write(features.tobytes())
            file.flush()
            os.fsync(file.fileno())
    return np.memmap(path, np.float32, "r", shape=(len(rows), width))
