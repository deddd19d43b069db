"""Arrays of images, feature vectors or texts, with their labels."""

from collections.abc import Sequence

import numpy as np

from replaybench.data.dataset import ReadOptions, allow_only
from replaybench.data.entities import (
    Identifiers,
    holds_entities,
    holds_recurring_names,
    names_entity,
    names_id,
)
from replaybench.data.formats.images import is_image_name, resized
from replaybench.data.formats.pixels import as_bytes, channels_first, levels_of
from replaybench.data.formats.table import MISSING
from replaybench.data.intake import Intake, PixelForm
from replaybench.data.parts import PART_NAMES, part_column
from replaybench.data.reading import Reading
from replaybench.data.texts import text_blocks
from replaybench.data.user.fields import IDENTIFIER
from replaybench.data.user.labels import annotated, as_texts, name_classes, numbered
from replaybench.errors import ReplayBenchError

Arrays = dict[str, np.ndarray]  # "x" and "label"; optionally "task", "split", "level" and identifiers.


def read_arrays(origin: object, parts: dict[int | None, Arrays], options: ReadOptions, names: Sequence[str]) -> Reading:
    """`parts` has the single key None where the source has no parts. `names` are those of the labels, if stated."""
    parts = dict(sorted(parts.items()))
    for part, arrays in parts.items():
        _check_samples(describe(origin, part), arrays)
    samples = [arrays["x"] for arrays in parts.values()]
    if len({_is_text(x) for x in samples}) > 1:
        raise ReplayBenchError(f"{origin}: some parts hold texts and others numbers; make them alike")
    if len({x.shape[1:] for x in samples}) > 1:
        raise ReplayBenchError(f"{origin}: its parts differ in shape: {', '.join(str(x.shape) for x in samples)}")
    reading = labelled_parts(origin, {part: _without_samples(arrays) for part, arrays in parts.items()}, options, names)
    if _is_text(samples[0]):
        allow_only(options, f"{origin}, texts", "target")
        texts = [text for part, arrays in parts.items() for text in _texts(describe(origin, part), arrays["x"])]
        reading.blocks = text_blocks(texts, origin, reading.notes)
    elif samples[0].ndim <= 2:
        allow_only(options, f"{origin}, feature vectors", "target")
        reading.blocks = (_features(describe(origin, part), arrays["x"]) for part, arrays in parts.items())
    else:
        usable = ("image_size", "channels") if samples[0].ndim == 4 else ("image_size",)
        allow_only(options, f"{origin}, images of shape {samples[0].shape[1:]}", "target", *usable)
        images = [channels_first(x, options.channels, origin) for x in samples]
        black, white = levels_of(images, origin, reading.notes)
        levels = tuple(np.ravel(black).tolist()), tuple(np.ravel(white).tolist())
        are_floats = images[0].dtype.kind == "f"
        reading.intake = Intake(pixels=PixelForm(levels=levels, are_floats=are_floats, channels=options.channels))
        blocks = as_bytes(images, black, white)
        reading.blocks = (piece for block in blocks for piece in resized(block, options.image_size))
    return reading


def labelled_parts(
    origin: object, parts: dict[int | None, Arrays], options: ReadOptions, names: Sequence[str]
) -> Reading:
    if options.wants_plain_text:
        raise ReplayBenchError(f"{origin}: has labels, but target={options.target} needs files of plain text")
    if len({frozenset(arrays) for arrays in parts.values()}) > 1:
        raise ReplayBenchError(f"{origin}: only some of its parts have task, split, level or an identifier")
    columns: dict[str, list[str]] = {}
    for part, arrays in parts.items():
        for role, values in arrays.items():
            place = f"{describe(origin, part)}: the {role} array"
            if role != "label":
                columns.setdefault(role, []).extend(as_texts(values, place))
            elif not options.classless_target:
                columns.setdefault(role, []).extend(_classes(values, place))
    counts = [len(arrays["label"]) for arrays in parts.values()]
    starts = np.cumsum([0, *counts])

    def where(row: int) -> str:
        index = np.searchsorted(starts, row, side="right") - 1
        return f"{describe(origin, list(parts)[index])}: row {row - starts[index]}"

    stated = [part for part in parts if part is not None]
    # A placeholder for targets that are not classes. `cached_reading` replaces it with the tasks.
    columns.setdefault("label", ["all"] * sum(counts))
    identifying = {role: columns.pop(role) for role in list(columns) if role.startswith(IDENTIFIER)}
    reading = annotated(origin, columns, where, part_column(stated, counts) if stated else None)
    reading.identifiers = _identifiers(identifying, is_named=options.group_column is not None)
    if target := options.classless_target:
        reading.targets = targets = _targets(origin, parts, options)
        if len(bad := np.argwhere(~target.allows(targets))):
            raise ReplayBenchError(f"{where(bad[0, 0])}: the target {targets[*bad[0]]} is not {target.allowed}")
        width = targets.shape[1]
        reading.target_names = tuple(names if len(names) == width else map(str, range(width)))
    elif names:
        name_classes(reading, names)
    return reading


def _identifiers(columns: dict[str, list[str]], is_named: bool) -> Identifiers:
    found = {}
    for role, texts in columns.items():
        name, (codes, values) = role.removeprefix(IDENTIFIER), numbered(texts)
        present = [value for value in values if value not in MISSING]
        is_entity = names_entity(name) and holds_entities(name, present, len(present))
        if is_named or is_entity or names_id(name) or holds_recurring_names(name, len(present), len(texts)):
            found[name] = np.where(np.array([value in MISSING for value in values])[codes], -1, codes)
    return found


def _classes(y: np.ndarray, origin: str) -> list[str]:
    try:
        return as_texts(y, origin)
    except ReplayBenchError as error:
        if y.ndim != 2 or y.dtype.kind not in "biuf":
            raise
        target = "multi-label" if np.isin(y, (0, 1)).all() else "regression"
        raise ReplayBenchError(f"{error}, or use --set target={target}") from error


def _targets(origin: object, parts: dict[int | None, Arrays], options: ReadOptions) -> np.ndarray:
    blocks = []
    for part, arrays in parts.items():
        y, place = arrays["label"], f"{describe(origin, part)}: the labels"
        y = np.array(y.tolist()) if y.dtype == object and all(map(np.isscalar, y.flat)) else y
        if y.dtype.kind not in "biuf" or y.ndim > 2 or not y.size:
            raise ReplayBenchError(
                f"{place} are {y.dtype} {y.shape}; target={options.target} needs numbers, (N,) or (N, K)"
            )
        blocks.append(_features(place, y))
    if len(widths := {block.shape[1] for block in blocks}) > 1:
        raise ReplayBenchError(f"{origin}: its parts differ in the number of targets: {sorted(widths)}")
    return np.concatenate(blocks)


def describe(origin: object, part: int | None) -> str:
    return str(origin) if part is None else f"{origin} ({PART_NAMES[part]})"


def _without_samples(arrays: Arrays) -> Arrays:
    return {role: values for role, values in arrays.items() if role != "x"}


def _check_samples(origin: str, arrays: Arrays) -> None:
    x = arrays["x"]
    if not (x.dtype.kind in "biuf" or _is_text(x)) or not 1 <= x.ndim <= 4 or not x.size:
        raise ReplayBenchError(
            f"{origin}: samples of type {x.dtype} and shape {x.shape} are neither images, vectors nor texts"
        )
    for role, values in arrays.items():
        if values.shape[:1] != x.shape[:1]:
            raise ReplayBenchError(f"{origin}: has {len(x):,} samples, but a {role} array of shape {values.shape}")
    if x.ndim > 2 and not (np.isfinite(x.min()) and np.isfinite(x.max())):
        row = next(row for row, image in enumerate(x) if not np.isfinite(image).all())
        raise ReplayBenchError(f"{origin}: the image in row {row} has NaN or infinite values")


def _is_text(x: np.ndarray) -> bool:
    if x.ndim not in (1, 2) or x.size != len(x):
        return False
    return x.dtype.kind in "UT" or (x.dtype == object and any(isinstance(cell, str) for cell in x.flat))


def _texts(origin: str, x: np.ndarray) -> list[str]:
    texts: list[str] = x.ravel().tolist()
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ReplayBenchError(f"{origin}: row {row}: {text!r:.40} is not a text, as the other samples are")
    if all(map(is_image_name, texts)):
        raise ReplayBenchError(f"{origin}: its samples are names of image files; give PIL images, or a CSV of paths")
    return texts


def _features(origin: str, x: np.ndarray) -> np.ndarray:
    x = x.reshape(len(x), -1)
    with np.errstate(over="ignore"):
        features = x.astype(np.float32, copy=False)
    if not (finite := np.isfinite(features)).all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise ReplayBenchError(f"{origin}: row {row}, column {column}: {x[row, column]} is not a finite float32")
    return features
