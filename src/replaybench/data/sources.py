"""The entry point for reading data. Readers are imported on use, so that listing the names is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from replaybench.errors import ReplayBenchError, unknown_name

if TYPE_CHECKING:
    from replaybench.data.dataset import Dataset, ReadOptions

    Readers = Mapping[str, Callable[[ReadOptions], Dataset]]

DATA_SETS: dict[str, str] = {
    "mnist-5k": "5,000 real MNIST digits, 28x28 grey; ships with the package",
    "mnist": "70,000 handwritten digits, 28x28 grey; found under --root or downloaded",
    "fashion-mnist": "70,000 clothes in 10 classes, 28x28 grey; found under --root or downloaded",
    "cifar10": "60,000 photos in 10 classes, 32x32 colour; found under --root or downloaded",
    "cifar100": "60,000 photos in 100 classes, 32x32 colour; found under --root or downloaded",
    "miniimagenet": "60,000 ImageNet photos in 100 classes, 84x84 colour; your copy under --root",
    "tiny-imagenet": "110,000 ImageNet photos in 200 classes, 64x64 colour; your copy under --root",
    "core50": "50 household objects in eleven recordings, 128x128 colour; your copy under --root",
    "openloris": "69 or 121 household objects under four factors, 50x50 colour; your copy under --root",
    "banking77": "13,083 customer questions in 77 classes, as text; found under --root or downloaded",
    "raven": "RAVEN, I-RAVEN or RAVEN-FAIR matrices in seven configurations; your copy under --root",
    "raven-generated": "RAVEN-style progressive matrices, generated on the spot; needs no files",
    "pgm": "one regime of the PGM matrices, in seven tasks made from their rules; your copy under --root",
}

# Published splits often hold a few copies. A leak of this share of held-out samples adds at most a point of accuracy.
_TOLERATED_OVERLAP = 0.01
_TOLERATED_SAMPLES = 2  # This many pass however small the part is, since even Iris repeats a row.


def load(source: object, options: ReadOptions | None = None, puzzle_readers: Readers | None = None) -> Dataset:
    """Read a named data set, a path, `(x, y)`, a map-style torch Dataset, or a dict of parts of either.

    The puzzles have a package of their own above this one, so their readers are passed in.
    """
    from replaybench.data.dataset import ReadOptions
    from replaybench.data.limits import MAX_IMAGE_SIZE

    options = options or ReadOptions()
    if options.image_size is not None and not 1 <= options.image_size <= MAX_IMAGE_SIZE:
        raise ReplayBenchError(f"--image-size must be from 1 to {MAX_IMAGE_SIZE}, not {options.image_size}")
    if isinstance(source, str) and source in DATA_SETS and source not in ("mnist-5k", "raven-generated"):
        return _load_named(source, options, puzzle_readers or {})
    dataset = _load_without_root(source, replace(options, root=None), puzzle_readers or {})
    _check_given_parts(dataset)
    if options.root is not None:
        dataset.notes += (f"--root is not used: {dataset.name} needs none",)
    return dataset


def _check_given_parts(dataset: Dataset) -> None:
    """Refuses or notes a leak between the user's parts. They are never changed, since others' results use them too."""
    from replaybench.data.entities import shared_with_training

    if dataset.groups is None or not (count := shared_with_training(dataset.groups, dataset.part).sum()):
        return
    leak = f"{count:,} held-out samples have a copy or their entity in training"
    if count > max(_TOLERATED_SAMPLES, _TOLERATED_OVERLAP * (~dataset.is_training).sum()):
        raise ReplayBenchError(
            f"{dataset.name}: {leak}, which would inflate every score. Give the data without parts, to have it split "
            "by group, or --set group_column=none to keep these parts"
        )
    dataset.notes += (f"the parts are kept as given, though {leak}",)


def _load_without_root(source: object, options: ReadOptions, puzzle_readers: Readers) -> Dataset:
    if isinstance(source, str) and source in DATA_SETS:
        return _load_named(source, options, puzzle_readers)
    if not isinstance(source, str | os.PathLike):
        from replaybench.data.user.python import load_python_data

        return load_python_data(source, options)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if source != "" and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        from replaybench.data.user.paths import load_path

        return load_path(path, options)
    if isinstance(source, str) and len(path.parts) <= 1 and not path.suffix:
        raise unknown_name("data set", source, DATA_SETS)
    raise ReplayBenchError(f"{path}: no such file or folder")


def _load_named(name: str, options: ReadOptions, puzzle_readers: Readers) -> Dataset:
    from replaybench.data.dataset import allow_only
    from replaybench.data.entities import NO_GROUPS

    if options.group_column is not None:
        raise ReplayBenchError(f"--set group_column does not apply to {name}, which keeps its published parts")
    if name in ("raven", "raven-generated", "pgm"):
        allow_only(options, name, "image_size", "per_configuration")
        return puzzle_readers[name](options)
    # Published results use these sets as they are, so copies are not grouped.
    options = replace(options, group_column=NO_GROUPS)
    if name == "banking77":
        from replaybench.data.named.banking77 import load_banking77

        allow_only(options, name)
        return load_banking77(options)

    from replaybench.data.named import cifar, core50, mnist, openloris, tiny_imagenet

    allow_only(options, name, "image_size")
    if name in ("mnist", "fashion-mnist"):
        return mnist.load_mnist(name, options)
    if name in ("cifar10", "cifar100"):
        return cifar.load_cifar(name, options)
    if name == "miniimagenet":
        from replaybench.data.named import miniimagenet  # It loads Arrow, which takes a while.

        return miniimagenet.load_miniimagenet(options)
    if name == "tiny-imagenet":
        return tiny_imagenet.load_tiny_imagenet(options)
    if name == "core50":
        return core50.load_core50(options)
    if name == "openloris":
        return openloris.load_openloris(options)
    return mnist.load_mnist_5k(options)
