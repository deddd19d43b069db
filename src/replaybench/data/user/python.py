"""Data given in Python: `(x, y)`, `(x, y, task)`, a map-style Dataset, or a dict of parts. Never imports torch."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from replaybench.data.dataset import TRAIN, Dataset, ReadOptions, allow_only
from replaybench.data.formats.images import Decoding, Picture, content_digest
from replaybench.data.intake import FeatureColumn, occurrences
from replaybench.data.parts import PART_WORDS
from replaybench.data.progress import with_progress
from replaybench.data.reading import Reading, cached_reading
from replaybench.data.user.arrays import Arrays, describe, labelled_parts, read_arrays
from replaybench.data.user.fields import Fields, find_fields, stated_names
from replaybench.data.user.labels import name_classes
from replaybench.errors import ReplayBenchError, one_line, unknown_name

_NAME = "python-data"
_ORIGIN = "the given data"
_ROLES = ("x", "label", "task")  # By position in a tuple.
_UNLABELLED_PARTS = ("unsupervised", "unlabeled", "unlabelled")
_ITEMS_READ_TWICE = 100  # Enough to notice an augmentation that alters one item in twenty.
_HIDDEN_LABEL = -1  # Hugging Face's mark on a test part whose labels are kept secret.


@dataclass
class _Part:
    origin: str
    data: Any
    arrays: Arrays = field(default_factory=dict)  # Without "x" where the samples are PIL images.
    fields: Fields | None = None  # Where the items are dicts.

    def item(self, index: int) -> dict[str, Any]:
        """One item's values by their roles."""
        item = self.fetch(index)
        if self.fields is None:
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise ReplayBenchError(
                    f"{self.origin}: item {index} is not a pair of sample and label, a triple with the task, or a dict"
                )
            return dict(zip(_ROLES, item, strict=False))
        for key in (*self.fields.sample, *self.fields.roles.values()):
            if not isinstance(item, Mapping) or key not in item:
                raise ReplayBenchError(f"{self.origin}: item {index} has no field {key!r}")
        pieces = [item[key] for key in self.fields.sample]
        if len(pieces) > 1:
            pieces = ["\n".join(str(piece) for piece in pieces if piece is not None)]
        return {"x": pieces[0]} | {role: item[key] for role, key in self.fields.roles.items()}

    def fetch(self, index: int) -> Any:
        try:
            return self.data[index]
        except Exception as error:
            raise ReplayBenchError(f"{self.origin}: item {index} cannot be read ({one_line(error)})") from error

    def names(self, role: str) -> list[str]:
        return stated_names(self.data, self.fields.roles.get(role)) if self.fields else []


def load_python_data(source: object, options: ReadOptions) -> Dataset:
    identity, read = _identity_and_reader(source, options)
    return cached_reading(_NAME, identity, options, [], read)


def read_python_data(source: object, options: ReadOptions) -> Reading:
    return _identity_and_reader(source, options)[1]()


def _identity_and_reader(source: object, options: ReadOptions) -> tuple[object, Callable[[], Reading]]:
    digest, notes = hashlib.sha256(), list[str]()
    parts: dict[int | None, _Part] = {}
    for number, data in _given_parts(source, notes).items():
        part = _read_part(_Part(describe(_ORIGIN, number), data), options, digest)
        if number not in (None, TRAIN) and part.names("label") and np.all(part.arrays["label"] == _HIDDEN_LABEL):
            notes.append(f"{part.origin} has no labels, so it is not used")
            continue
        parts[number] = part
        for role, values in sorted(part.arrays.items()):
            digest.update(repr((number, role)).encode())
            _add_array(digest, values)
    by_fields = [part.fields for part in parts.values() if part.fields]
    if len({(fields.sample, *fields.roles.items()) for fields in by_fields}) > 1:
        raise ReplayBenchError(f"{_ORIGIN}: its parts have different fields; make them alike")
    notes += by_fields[0].describe() if by_fields else []
    classes = _agreed([getattr(part.data, "classes", None) for part in parts.values()], "`classes`")
    label_names = _agreed([part.names("label") or None for part in parts.values()], "label names")
    task_names = _agreed([part.names("task") or None for part in parts.values()], "task names")
    columns = _columns_of_frames(list(parts.values()))
    keys = tuple(map(str, by_fields[0].sample)) if by_fields else ()

    def read() -> Reading:
        rest = replace(options, label_column=None, text_column=None, task_column=None) if by_fields else options
        arrays = {number: part.arrays for number, part in parts.items()}
        if all("x" in found for found in arrays.values()):
            reading = read_arrays(_ORIGIN, arrays, rest, label_names)
        elif any("x" in found for found in arrays.values()):
            raise ReplayBenchError(f"{_ORIGIN}: some parts hold PIL images and others arrays; make them alike")
        else:
            reading = labelled_parts(_ORIGIN, arrays, rest, label_names)
            reading.blocks = _decoded(list(parts.values()), rest, reading)
        # A target_transform may have changed the labels, so `classes` is used only if it fits them exactly.
        if not options.classless_target and reading.class_names == tuple(map(str, range(len(classes)))):
            name_classes(reading, classes)
        known = {str(position): name for position, name in enumerate(task_names)}
        reading.task_names = tuple(known.get(name, name) for name in reading.task_names)
        reading.notes += notes
        if columns and any(part.arrays["x"].dtype.kind not in "biuf" for part in parts.values()):
            reading.intake = replace(reading.intake, fields=(columns[0].name,))  # A frame of one column of texts.
        else:
            reading.intake = replace(reading.intake, columns=columns, fields=keys)
        return reading

    return (digest.hexdigest(), classes, label_names, task_names, notes, columns, keys), read


def _columns_of_frames(parts: list[_Part]) -> tuple[FeatureColumn, ...]:
    """Where the samples are a data frame, its columns."""
    frames = [part.data[0] for part in parts if isinstance(part.data, tuple | list)]
    stated = [list(map(str, getattr(frame, "column_names", getattr(frame, "columns", ())))) for frame in frames]
    names = stated[0] if stated else []
    if any(other != names and sorted(other) == sorted(names) for other in stated):
        raise ReplayBenchError(f"{_ORIGIN}: its parts have their columns in different orders; make them alike")
    return tuple(map(FeatureColumn, names, occurrences(names)))


def _given_parts(source: object, notes: list[str]) -> dict[int | None, Any]:
    if not isinstance(source, Mapping):
        return {None: source}
    notes += [f"the part {key!r} has no labels, so it is not used" for key in source if key in _UNLABELLED_PARTS]
    keys = [key for key in source if key not in _UNLABELLED_PARTS]
    for key in keys:
        if key not in PART_WORDS:
            raise unknown_name("part of the given data", key, ("train", "test", "validation"))
    parts: dict[int | None, Any] = {PART_WORDS[key]: source[key] for key in keys}
    if len(parts) < len(keys) or TRAIN not in parts:
        raise ReplayBenchError(f"{_ORIGIN}: needs the key 'train', and each part once; it has {list(source)}")
    return dict(sorted(parts.items()))


def _read_part(part: _Part, options: ReadOptions, digest: Any) -> _Part:
    data, origin = part.data, part.origin
    if _is_columns(data):
        if not (isinstance(data[0], list | tuple) and data[0] and isinstance(data[0][0], Image.Image)):
            others = {
                role: _as_array(column, f"{origin}: the {role}s")
                for role, column in zip(_ROLES[1:], data[1:], strict=False)
            }
            part.arrays = {"x": _as_samples(data[0], f"{origin}: x")} | others
            return part
        for role, column in zip(_ROLES, data, strict=False):
            if len(column) != len(data[0]):
                raise ReplayBenchError(f"{origin}: has {len(data[0]):,} images, but {len(column):,} {role}s")
        part.data = list(zip(*data, strict=True))
    elif not _is_map_style(data):
        raise ReplayBenchError(
            f"{origin}: a {type(data).__name__} cannot be read; give (x, y), (x, y, task), a map-style Dataset of "
            "such tuples or of dicts, or a dict of those with the keys 'train' and 'test'"
        )
    if not len(part.data):
        raise ReplayBenchError(f"{origin}: holds no samples")
    if isinstance(first := part.fetch(0), Mapping):
        part.fields = find_fields(first, options, origin)
    _refuse_random_items(part)
    part.arrays = _from_items(part, options, digest)
    return part


def _refuse_random_items(part: _Part) -> None:
    """Each item is copied once, so a random transform would be frozen at one unseeded draw, in the test part too."""
    count = len(part.data)
    indices = [step * count // _ITEMS_READ_TWICE for step in range(_ITEMS_READ_TWICE)]
    first_seen: dict[int, bytes] = {}
    for index in 2 * indices:
        digest = hashlib.sha256()
        for role, value in part.item(index).items():
            if isinstance(value, Image.Image):
                digest.update(content_digest(value))
            else:
                name = "sample" if role == "x" else role
                _add_array(digest, np.atleast_1d(_as_array(value, f"{part.origin}: {name} {index}")))
        if first_seen.setdefault(index, digest.digest()) != digest.digest():
            raise ReplayBenchError(
                f"{part.origin}: item {index} differs each time it is read, and one random draw would be frozen; "
                "take the random transforms out, and augment images with the settings crop, flip and distort"
            )


def _is_columns(data: Any) -> bool:
    """True for `(x, y)` and `(x, y, task)`, and false for a list of just two or three items."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        return False
    if not all(hasattr(column, "__len__") and not isinstance(column, Mapping | str) for column in data):
        return False
    # A list of two pairs looks like (x, y). It is read as that, since two items are too few to train and test on.
    return len(data) == 2 or not all(isinstance(item, tuple | list) and len(item) in (2, 3) for item in data)


def _is_map_style(data: Any) -> bool:
    is_array = hasattr(data, "shape") and not isinstance(getattr(data, "features", None), Mapping)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not (is_array or isinstance(data, str))


def _from_items(part: _Part, options: ReadOptions, digest: Any) -> Arrays:
    """PIL images may be large, so they are only added to the digest here, and fetched again to be decoded."""
    origin, count = part.origin, len(part.data)
    columns: dict[str, list[Any]] = {}
    x, first = None, None
    for index in with_progress(range(count), "Reading samples", count):
        item = part.item(index)
        sample = item.pop("x")
        if isinstance(sample, Image.Image):
            form = "a PIL image"
            digest.update(content_digest(sample))
        elif sample is None:
            raise ReplayBenchError(f"{origin}: sample {index} is missing")
        elif isinstance(sample, str):
            form, x = "text", np.empty(count, object) if x is None else x
        else:
            sample = _as_array(sample, f"{origin}: sample {index}")
            form = f"{sample.dtype} {sample.shape}"
            x = np.empty((count, *sample.shape), sample.dtype) if x is None else x
        form += " with a task" if "task" in item else ""
        first = first or form
        if form != first:
            raise ReplayBenchError(
                f"{origin}: sample {index} is {form}, but sample 0 is {first}; make them alike, or give PIL images"
            )
        if x is not None:
            x[index] = sample
        for role, value in item.items():
            columns.setdefault(role, []).append(_as_array(value, f"{origin}: {role} {index}"))
    if (names := part.names("label")) and columns["label"][0].ndim:  # Lists of the labels that apply.
        if options.wants_tags:
            columns["label"] = [np.isin(range(len(names)), present) for present in columns["label"]]
        elif any(len(present) != 1 for present in columns["label"]):
            raise ReplayBenchError(f"{origin}: its samples have lists of labels; set target=multi-label")
    arrays = {role: _as_array(values, f"{origin}: the {role}s") for role, values in columns.items()}
    return arrays | ({} if x is None else {"x": x})


def _as_samples(value: Any, origin: str) -> np.ndarray:
    # Texts stay Python objects. In a NumPy string array, each would take four bytes for every letter of the longest.
    if isinstance(value, list | tuple) and any(isinstance(sample, str) for sample in value):
        return np.fromiter(value, object)
    x = _as_array(value, origin)
    if x.dtype == object and not (x.ndim and x.size == len(x) and any(isinstance(cell, str) for cell in x.flat)):
        return _as_array(x.tolist(), origin)  # A data frame with columns of several types.
    return x


def _as_array(value: Any, origin: str) -> np.ndarray:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ReplayBenchError(f"{origin} is not a regular array ({one_line(error)})") from error


def _add_array(digest: Any, values: np.ndarray) -> None:
    digest.update(repr((values.dtype, values.shape)).encode())
    for start in range(0, len(values) if values.ndim else 0, 256):
        block = values[start : start + 256]
        digest.update(ascii(block.tolist()).encode() if values.dtype.kind in "OT" else block.tobytes())


def _agreed(stated: list[Any], what: str) -> list[str]:
    """The label names that all parts state.

    ImageFolder numbers each part's folders anew, so a difference is refused.
    """
    stated = [list(map(str, names)) for names in stated if isinstance(names, list)]
    if any(names != stated[0] for names in stated):
        raise ReplayBenchError(f"{_ORIGIN}: its parts have different {what}, so their labels mean different things")
    return stated[0] if stated else []


def _decoded(parts: list[_Part], options: ReadOptions, reading: Reading) -> Decoding:
    allow_only(options, "PIL images", "image_size", "target")

    def pictures() -> Iterator[Picture]:
        for part in parts:
            yield from ((f"{part.origin}: sample {index}", part.item(index)["x"]) for index in range(len(part.data)))

    return Decoding(pictures, len(reading.y), options.image_size, reading.notes)
