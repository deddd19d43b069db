"""OpenLORIS's four factors at three levels, simulated on any image set. This is not OpenLORIS."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import Dataset
from replaybench.data.progress import with_progress
from replaybench.data.scenarios import dealt
from replaybench.errors import ReplayBenchError
from replaybench.randomness import Streams

_VERSION = 2
_BLOCK = 500


def illumination(image: np.ndarray, level: int, other: np.ndarray, rng: Generator) -> np.ndarray:
    return (image * (1.0, 0.6, 0.3)[level]).round().astype(np.uint8)


def occlusion(image: np.ndarray, level: int, other: np.ndarray, rng: Generator) -> np.ndarray:
    """Covers nothing, one quadrant or one half in grey. A freely placed patch would always hide a centred object."""
    covered = image.copy()
    turned = np.rot90(covered, int(rng.integers(4)), axes=(1, 2))
    turned[:, : turned.shape[1] // 2, : turned.shape[2] * level // 2] = 128
    return covered


def object_size(image: np.ndarray, level: int, other: np.ndarray, rng: Generator) -> np.ndarray:
    height, width = (max(1, side) for side in _scaled(image, (1.0, 0.7, 0.45)[level]))
    top, left = (image.shape[1] - height) // 2, (image.shape[2] - width) // 2
    shrunk = np.zeros_like(image)
    for plane, source in zip(shrunk, image, strict=True):
        plane[top : top + height, left : left + width] = Image.fromarray(source).resize((width, height))
    return shrunk


def clutter(image: np.ndarray, level: int, other: np.ndarray, rng: Generator) -> np.ndarray:
    """None, three or six scraps of another image, laid over this one where they are brighter."""
    height, width = _scaled(image, 0.3)
    cluttered = image.copy()
    for _ in range(3 * level):
        place = _window(image, height, width, rng)
        cluttered[place] = np.maximum(cluttered[place], other[_window(other, height, width, rng)])
    return cluttered


FACTORS = {"illumination": illumination, "occlusion": occlusion, "object size": object_size, "clutter": clutter}


def with_factors(source: Dataset) -> Dataset:
    """Each image gets one factor, which is its task, at one level. Classes are spread evenly over all twelve."""
    if source.kind != "images":
        raise ReplayBenchError(f"--scenario factors needs images, but {source.name} holds {source.kind}")

    def build(store: Store) -> Dataset:
        cell = dealt(source, source.part, 12, Streams(0).at("factors"))
        level, task = np.divmod(cell, len(FACTORS))
        return replace(
            source,
            name=f"{source.name} with simulated factors",
            x=store(_altered(source, task, level)),
            task=task,
            task_names=tuple(FACTORS),
            level=level,
            checksum="",
        )

    return replace(cached(("factors", _VERSION, source.name, source.checksum), [], build), intake=source.intake)


def _altered(source: Dataset, task: np.ndarray, level: np.ndarray) -> Iterator[np.ndarray]:
    factors, streams = list(FACTORS.values()), Streams(0)
    # Scraps come from an image of the same part, so that no test pixel is trained on.
    others = np.arange(len(source.y))
    for part in np.unique(source.part):
        others[source.part == part] = streams.at("scraps").permutation(np.flatnonzero(source.part == part))
    for start in with_progress(range(0, len(others), _BLOCK), "Applying factors"):
        rows = np.arange(start, min(start + _BLOCK, len(others)))
        images = zip(rows.tolist(), source.take(rows), source.take(others[rows]), strict=True)
        yield np.stack([factors[task[i]](x, level[i], other, streams.at("places", i)) for i, x, other in images])


def _scaled(image: np.ndarray, share: float) -> tuple[int, int]:
    return round(image.shape[1] * share), round(image.shape[2] * share)


def _window(image: np.ndarray, height: int, width: int, rng: Generator) -> tuple[slice, slice, slice]:
    top, left = rng.integers(image.shape[1] - height + 1), rng.integers(image.shape[2] - width + 1)
    return slice(None), slice(top, top + height), slice(left, left + width)
