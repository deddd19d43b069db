"""Data given in Python: `(x, y)`, a map-style Dataset of pairs, or a dict of parts of either. Never imports torch."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from replaybench.data.dataset import Dataset, ReadOptions
from replaybench.data.formats.images import Picture, decode
from replaybench.data.options import allow_only
from replaybench.data.own.arrays import Arrays, describe, labelled_parts, read_arrays
from replaybench.data.own.labels import as_texts, name_classes
from replaybench.data.parts import PART_WORDS
from replaybench.data.progress import with_progress
from replaybench.data.reading import Reading, cached_reading
from replaybench.errors import ReplayBenchError, one_line, unknown_name

_NAME = "python-data"
_ORIGIN = "the given data"


def load_python_data(source: object, options: ReadOptions) -> Dataset:
    given = _parts(source)
    digest = hashlib.sha256()
    parts: dict[int | None, Arrays] = {}
    for part, data in given.items():
        origin = describe(_ORIGIN, part)
        parts[part] = _from_pairs(data, origin, digest) if _is_pairs(data) else _from_arrays(data, origin)
        digest.update(repr((part, as_texts(parts[part]["label"], f"{origin}: the label array"))).encode())
        if "x" in parts[part]:
            _add_array(digest, parts[part]["x"])
    names = _stated_class_names(given)

    def read() -> Reading:
        if all("x" in arrays for arrays in parts.values()):
            reading = read_arrays(_ORIGIN, parts, options)
        else:
            reading = _read_pictures(given, parts, options)
        # A target_transform may have made `classes` stale, so it only counts where it fits the labels exactly.
        if reading.class_names == tuple(map(str, range(len(names)))):
            name_classes(reading, names)
        return reading

    return cached_reading(_NAME, (digest.hexdigest(), names), options, [], read)


def _parts(source: object) -> dict[int | None, Any]:
    if not isinstance(source, Mapping):
        return {None: _as_pairs_if_pictures(source)}
    for key in source:
        if key not in PART_WORDS:
            raise unknown_name("part of the given data", key, ("train", "test", "validation"))
    parts: dict[int | None, Any] = {PART_WORDS[key]: _as_pairs_if_pictures(data) for key, data in source.items()}
    if len(parts) < len(source) or PART_WORDS["train"] not in parts:
        raise ReplayBenchError(f"{_ORIGIN}: needs the key 'train', and each part once; it has {list(source)}")
    return dict(sorted(parts.items()))


def _as_pairs_if_pictures(data: Any) -> Any:
    if not _is_pairs(data) and isinstance(data[0], list | tuple) and data[0] and isinstance(data[0][0], Image.Image):
        if len(data[0]) != len(data[1]):
            raise ReplayBenchError(f"{_ORIGIN}: has {len(data[0]):,} images, but {len(data[1]):,} labels")
        return list(zip(*data, strict=True))
    return data


def _is_pairs(data: Any) -> bool:
    """False for `(x, y)`. Two pairs would look the same, but are too few to train and test on."""
    if isinstance(data, tuple | list) and len(data) == 2 and all(hasattr(half, "__len__") for half in data):
        return False
    if (
        hasattr(data, "shape")
        or isinstance(data, str)
        or not (hasattr(data, "__getitem__") and hasattr(data, "__len__"))
    ):
        raise ReplayBenchError(
            f"{_ORIGIN}: a {type(data).__name__} cannot be read; give (x, y), a map-style Dataset of "
            "(sample, label) pairs, or a dict of either with the keys 'train' and 'test'"
        )
    return True


def _from_arrays(data: Any, origin: str) -> Arrays:
    x = _as_array(data[0], f"{origin}: x")
    if x.dtype == object:  # A data frame with columns of several types.
        x = _as_array(x.tolist(), f"{origin}: x")
    return {"x": x, "label": _as_array(data[1], f"{origin}: y")}


def _from_pairs(data: Any, origin: str, digest: Any) -> Arrays:
    """PIL images may be large, so they are only added to the digest here, and fetched again to be decoded."""
    if not len(data):
        raise ReplayBenchError(f"{origin}: holds no samples")
    labels, x, first = [], None, None
    for index in with_progress(range(len(data)), "Reading samples", len(data)):
        sample, label = _pair(data, index, origin)
        labels.append(_as_array(label, f"{origin}: label {index}"))
        if isinstance(sample, Image.Image):
            form = "a PIL image"
            described = (sample.mode, sample.size, sample.getpalette(), sample.info.get("transparency"))
            digest.update(repr((described, dict(sample.getexif()))).encode() + sample.tobytes())
        else:
            sample = _as_array(sample, f"{origin}: sample {index}")
            form = f"{sample.dtype} {sample.shape}"
            x = np.empty((len(data), *sample.shape), sample.dtype) if x is None else x
        first = first or form
        if form != first:
            raise ReplayBenchError(
                f"{origin}: sample {index} is {form}, but sample 0 is {first}; make them alike, or give PIL images"
            )
        if x is not None:
            x[index] = sample
    return {"label": _as_array(labels, f"{origin}: the labels")} | ({} if x is None else {"x": x})


def _pair(data: Any, index: int, origin: str) -> tuple[Any, Any]:
    try:
        item = data[index]
    except Exception as error:
        raise ReplayBenchError(f"{origin}: item {index} cannot be read ({one_line(error)})") from error
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ReplayBenchError(f"{origin}: item {index} is not a pair of sample and label")
    return item[0], item[1]


def _as_array(value: Any, origin: str) -> np.ndarray:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ReplayBenchError(f"{origin} is not a regular array ({one_line(error)})") from error


def _add_array(digest: Any, x: np.ndarray) -> None:
    digest.update(repr((x.dtype, x.shape)).encode())
    if x.ndim and x.dtype.kind in "biuf":  # Anything else is refused when it is read.
        for start in range(0, len(x), 256):
            digest.update(x[start : start + 256].tobytes())


def _stated_class_names(given: dict[int | None, Any]) -> list[str]:
    """The `classes` of torchvision's data sets. ImageFolder numbers each part's own folders, so they must agree."""
    stated = [list(map(str, data.classes)) for data in given.values() if isinstance(getattr(data, "classes", 0), list)]
    if any(names != stated[0] for names in stated):
        raise ReplayBenchError(f"{_ORIGIN}: its parts have different `classes`, so their labels mean different things")
    return stated[0] if stated else []


def _read_pictures(given: dict[int | None, Any], parts: dict[int | None, Arrays], options: ReadOptions) -> Reading:
    if any("x" in arrays for arrays in parts.values()):
        raise ReplayBenchError(f"{_ORIGIN}: some parts hold PIL images and others arrays; make them alike")
    allow_only(options, "PIL images", "image_size")

    def pictures() -> Iterator[Picture]:
        for part, data in given.items():
            origin = describe(_ORIGIN, part)
            yield from ((f"{origin}: sample {index}", _pair(data, index, origin)[0]) for index in range(len(data)))

    reading = labelled_parts(_ORIGIN, parts)
    reading.blocks = decode(pictures, len(reading.y), options.image_size, reading.notes)
    return reading
