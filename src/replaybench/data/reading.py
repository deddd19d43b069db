"""What a reader found, and the checks and the split that turn it into a cached Dataset."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from replaybench.data.cache import Store, cached
from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.formats.images import within_room
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.data.parts import split_by_group
from replaybench.errors import ReplayBenchError

_LONGEST_TEXT = 4096
_QUANTITY = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


@dataclass
class Reading:
    """Where the target is not a class, `y` and `class_names` are replaced by the tasks, or by one task for all."""

    origin: object  # What messages call the source.
    blocks: Iterable[np.ndarray]  # Lazy, so that labels are checked before anything is decoded.
    y: np.ndarray
    class_names: tuple[str, ...]
    part: np.ndarray
    notes: list[str] = field(default_factory=list)
    task: np.ndarray | None = None
    task_names: tuple[str, ...] = ()
    level: np.ndarray | None = None
    target: Literal["class", "regression", "multi-label"] = "class"
    targets: np.ndarray | None = None
    target_names: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()
    linked: list[Path] = field(default_factory=list)  # Files that the source points to.


def cached_reading(
    name: str, identity: object, options: ReadOptions, files: Iterable[Path], read: Callable[[], Reading]
) -> Dataset:
    linked: list[Path] = []

    def build(store: Store) -> Dataset:
        reading = read()
        linked.extend(reading.linked)
        return _assemble(name, reading, store)

    return cached((name, identity, replace(options, root=None)), files, build, linked)


def text_block(texts: Sequence[str], notes: list[str]) -> np.ndarray:
    """All the texts as one block. Every row takes the longest one's room, so long ones are cut."""
    sizes = np.fromiter((len(text.encode(errors="replace")) for text in texts), np.int64)
    if cut := np.sum(sizes > _LONGEST_TEXT):
        notes.append(f"{cut:,} texts are cut to their first {_LONGEST_TEXT:,} bytes")
    width = min(_LONGEST_TEXT, sizes.max(initial=1))
    check_bytes("the block of texts", len(texts) * width, MAX_ARRAY_BYTES)
    encoded = (text.encode(errors="replace")[:width].decode(errors="ignore").encode() for text in texts)
    return np.fromiter(encoded, f"S{width}", len(texts))


def note_unofficial_counts(reading: Reading, train: int, test: int) -> None:
    found = (np.sum(reading.part == TRAIN), np.sum(reading.part == TEST))
    if found != (train, test):
        reading.notes.append(
            f"this copy has {found[0]:,} training and {found[1]:,} test samples, not {train:,} and {test:,}"
        )


def _assemble(name: str, reading: Reading, store: Store) -> Dataset:
    if not (reading.part == TRAIN).any():
        raise ReplayBenchError(f"{reading.origin}: holds no training samples")
    if reading.target == "class":
        _check_labels(reading)
    else:
        _check_targets(reading)
        _group_by_task(reading)
    if not (reading.part == TEST).any():
        _hold_out_test_part(reading)
    _check_coverage(reading)
    x = store(within_room(reading.blocks, len(reading.y)))
    return Dataset(
        name=name,
        kind="text" if x.ndim == 1 else "features" if x.ndim == 2 else "images",
        x=x,
        y=reading.y.astype(np.int64),
        part=reading.part.astype(np.int8),
        class_names=reading.class_names,
        task=reading.task,
        task_names=reading.task_names,
        level=reading.level,
        target=reading.target,
        targets=reading.targets,
        target_names=reading.target_names,
        columns=reading.columns,
        notes=tuple(reading.notes),
    )


def _check_labels(reading: Reading) -> None:
    origin, names = reading.origin, reading.class_names
    if len(names) < 2:
        raise ReplayBenchError(f"{origin}: has only the class {names[0]!r}; at least two are needed")
    outside = reading.y[(reading.y < 0) | (reading.y >= len(names))]
    if len(outside):
        raise ReplayBenchError(f"{origin}: has the label {outside[0]}, but labels run from 0 to {len(names) - 1}")
    if untrained := _absent(names, reading.y[reading.part == TRAIN]):
        advice = _regression_advice(reading)
        raise ReplayBenchError(f"{origin}: no training samples of class {untrained}; every class needs some{advice}")
    if (advice := _regression_advice(reading)) and not all(name.lstrip("-").isdigit() for name in names):
        reading.notes.append(f"the labels have fractions, and are taken as {len(names):,} classes{advice}")


def _regression_advice(reading: Reading) -> str:
    numeric = reading.target == "class" and all(map(_QUANTITY.fullmatch, reading.class_names))
    return "; if the labels are quantities, use --set target=regression" if numeric else ""


def _check_targets(reading: Reading) -> None:
    with np.errstate(over="ignore"):
        targets = np.asarray(reading.targets, np.float32).reshape(len(reading.part), -1)
    binary = reading.target == "multi-label"
    if len(bad := np.argwhere(~(np.isin(targets, (0, 1)) if binary else np.isfinite(targets)))):
        wanted = "0 or 1" if binary else "a finite float32"
        raise ReplayBenchError(f"{reading.origin}: row {bad[0, 0]}: the target {targets[*bad[0]]} is not {wanted}")
    if (targets == targets[0]).all():
        raise ReplayBenchError(f"{reading.origin}: every sample has the same target, so there is nothing to learn")
    reading.targets = targets
    reading.target_names = reading.target_names or tuple(map(str, range(targets.shape[1])))


def _group_by_task(reading: Reading) -> None:
    if reading.task is None:
        reading.task, reading.task_names = np.zeros(len(reading.part), np.int64), ("all",)
        reading.notes.append(
            "no tasks were given, so all samples are one; in a table, --set task_column=NAME gives them"
        )
    reading.y, reading.class_names = reading.task, reading.task_names


def _hold_out_test_part(reading: Reading) -> None:
    rows = reading.part == TRAIN
    groups = reading.y[rows].astype(np.int64, copy=False)
    group = "class" if reading.target == "class" else "task"
    single = np.flatnonzero(np.bincount(groups) == 1)
    if len(single):
        raise ReplayBenchError(
            f"{reading.origin}: {group} {reading.class_names[single[0]]!r} has one sample, "
            f"and needs two to be both trained and tested{_regression_advice(reading)}"
        )
    if reading.task is not None:
        groups = groups * len(reading.task_names) + reading.task[rows]
    kept = "; the validation part is kept as it is" if not rows.all() else ""
    reading.part[rows] = split_by_group(groups)
    reading.notes.append(f"no test part was given, so each {group} is split 80/20 with a fixed seed{kept}")


def _check_coverage(reading: Reading) -> None:
    if untested := _absent(reading.class_names, reading.y[reading.part == TEST]):
        reading.notes.append(f"no test samples of class {untested}")
    if reading.task is not None:
        for part, word in ((TRAIN, "training"), (TEST, "test")):
            if lacking := _absent(reading.task_names, reading.task[reading.part == part]):
                raise ReplayBenchError(f"{reading.origin}: no {word} samples in task {lacking}")


def _absent(names: tuple[str, ...], present: np.ndarray) -> str:
    missing = [repr(names[index]) for index in np.setdiff1d(np.arange(len(names)), present)]
    return ", ".join(missing[:3]) + (f" and {len(missing) - 3} more" if len(missing) > 3 else "")
