"""What a reader found, and the checks and the split that turn it into a cached Dataset."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from replaybench.data.cache import Store, cached, within_room
from replaybench.data.dataset import TEST, TRAIN, Dataset, ReadOptions
from replaybench.data.entities import NO_GROUPS, ONLY_COPIES, Identifiers, choose_entity
from replaybench.data.formats.images import Decoding
from replaybench.data.groups import Copies, joined_groups
from replaybench.data.intake import Intake, PixelForm
from replaybench.data.parts import fixed_draws, held_out
from replaybench.errors import ReplayBenchError

_TEST_SHARE = 0.2
_QUANTITY = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


@dataclass
class Reading:
    """A source's labels, with its samples still to be decoded.

    Where the target is not a class, `y` and `class_names` are later replaced by the tasks.
    """

    origin: object  # What messages call the source.
    blocks: Iterable[np.ndarray]  # Lazy, so that labels are checked before anything is decoded.
    y: np.ndarray
    class_names: tuple[str, ...]
    part: np.ndarray
    notes: list[str] = field(default_factory=list)
    task: np.ndarray | None = None
    task_names: tuple[str, ...] = ()
    level: np.ndarray | None = None
    targets: np.ndarray | None = None  # Float32 (N, K), or None if the labels are classes.
    target_names: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()
    intake: Intake = field(default_factory=Intake)
    linked: list[Path] = field(default_factory=list)  # Files that the source points to.
    # If `group_column` names a column, this holds only that one.
    identifiers: Identifiers = field(default_factory=dict)
    # For samples that depend on the split. It is called with the only block once the test part is known.
    finish: Callable[[np.ndarray], Iterable[np.ndarray]] | None = None


def cached_reading(
    name: str, identity: object, options: ReadOptions, files: Iterable[Path], read: Callable[[], Reading]
) -> Dataset:
    linked: list[Path] = []

    def build(store: Store) -> Dataset:
        reading = read()
        linked.extend(reading.linked)
        return _assemble(name, reading, options, store)

    return cached((name, identity, replace(options, root=None)), files, build, linked)


def note_unofficial_counts(reading: Reading, train: int, test: int) -> None:
    found = (np.sum(reading.part == TRAIN), np.sum(reading.part == TEST))
    if found != (train, test):
        reading.notes.append(
            f"this copy has {found[0]:,} training and {found[1]:,} test samples, not {train:,} and {test:,}"
        )


def _assemble(name: str, reading: Reading, options: ReadOptions, store: Store) -> Dataset:
    group_column = options.group_column
    if not (reading.part == TRAIN).any():
        raise ReplayBenchError(f"{reading.origin}: holds no training samples")
    if reading.targets is None:
        _check_labels(reading)
    elif (reading.targets == reading.targets[0]).all():
        raise ReplayBenchError(f"{reading.origin}: every sample has the same target, so there is nothing to learn")
    else:
        _group_by_task(reading)
    has_test_part = (reading.part == TEST).any()
    if has_test_part:
        _check_coverage(reading)
    else:
        _refuse_lone_samples(reading)
    entity = _entity(reading, group_column)

    copies = Copies()
    blocks = reading.blocks if group_column == NO_GROUPS else copies.watching(reading.blocks)
    if reading.finish:
        [x] = blocks
    else:
        x = store(within_room(blocks, len(reading.y)))
    groups = None
    if group_column != NO_GROUPS:
        groups = joined_groups(copies.numbers(x, reading.y), None if entity is None else reading.identifiers[entity])
    if groups is not None and (entity is not None or not has_test_part):
        reading.notes.append(
            f"{_grouped(entity)} stay together in every split made here: "
            f"{len(groups):,} samples form {groups.max() + 1:,} groups"
        )
    if not has_test_part:
        _hold_out_test_part(reading, groups, entity)
        _check_coverage(reading)
    if reading.finish:
        x = store(within_room(reading.finish(x), len(reading.y)))
    if isinstance(reading.blocks, Decoding):
        reading.intake = replace(reading.intake, pixels=PixelForm(reading.blocks.crop, reading.blocks.white))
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
        target=options.target or "class",
        targets=reading.targets,
        target_names=reading.target_names,
        columns=reading.columns,
        notes=tuple(reading.notes),
        groups=groups,
        intake=reading.intake,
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


def refuse_fractions_as_classes(dataset: Dataset) -> None:
    """Refuses labels such as 0.5, which are probably quantities. Call it only if the user named no target."""
    names = dataset.class_names
    fractions = [name for name in names if not name.lstrip("+-").isdigit()]
    if dataset.target == "class" and fractions and all(map(_QUANTITY.fullmatch, names)):
        raise ReplayBenchError(
            f"{dataset.name}: the labels have fractions, such as {fractions[0]}; --set target=regression if they are "
            f"quantities, or target=class if they are {len(names):,} classes"
        )


def _regression_advice(reading: Reading) -> str:
    numeric = reading.targets is None and all(map(_QUANTITY.fullmatch, reading.class_names))
    return "; if the labels are quantities, use --set target=regression" if numeric else ""


def _group_by_task(reading: Reading) -> None:
    if reading.task is None:
        reading.task, reading.task_names = np.zeros(len(reading.part), np.int64), ("all",)
        reading.notes.append(
            "no tasks were given, so all samples are one; in a table, --set task_column=NAME gives them"
        )
    reading.y, reading.class_names = reading.task, reading.task_names


def _entity(reading: Reading, group_column: str | None) -> str | None:
    """The name of the identifier whose rows stay together."""
    if group_column in (NO_GROUPS, ONLY_COPIES):
        return None
    if group_column is None:
        labels = [reading.y] if reading.task is None else [reading.y, reading.task]
        return choose_entity(reading.origin, reading.identifiers, reading.part, labels)
    if not reading.identifiers:
        raise ReplayBenchError(
            f"{reading.origin}: has no column {group_column!r}; here group_column can be {ONLY_COPIES} or {NO_GROUPS}"
        )
    return next(iter(reading.identifiers))


def _grouped(entity: str | None) -> str:
    return "exact copies" if entity is None else f"rows with one {entity!r}, and exact copies,"


def _unit(reading: Reading) -> str:
    return "class" if reading.targets is None else "task"


def _refuse_lone_samples(reading: Reading) -> None:
    single = np.flatnonzero(np.bincount(reading.y[reading.part == TRAIN].astype(np.int64)) == 1)
    if len(single):
        raise ReplayBenchError(
            f"{reading.origin}: {_unit(reading)} {reading.class_names[single[0]]!r} has one sample, "
            f"and needs two to be both trained and tested{_regression_advice(reading)}"
        )


def _hold_out_test_part(reading: Reading, groups: np.ndarray | None, entity: str | None) -> None:
    rows = np.flatnonzero(reading.part == TRAIN)
    strata = reading.y[rows].astype(np.int64)
    if reading.task is not None:
        strata = strata * len(reading.task_names) + reading.task[rows]
    kept = "; the validation part is kept as it is" if len(rows) < len(reading.y) else ""
    held = held_out(strata, rows if groups is None else groups[rows], _TEST_SHARE, fixed_draws("test split", len(rows)))
    reading.part[rows[held]] = TEST
    reading.notes.append(f"no test part was given, so each {_unit(reading)} is split 80/20 with a fixed seed{kept}")
    if groups is None:
        return
    for unit, names, column in (("task", reading.task_names, reading.task), ("class", reading.class_names, reading.y)):
        if column is not None and (untested := _absent(names, column[reading.part == TEST])):
            raise ReplayBenchError(
                f"{reading.origin}: {_grouped(entity)} stay in one part, which leaves no test samples in {unit} "
                f"{untested}; add samples or a test part, or split row by row with --set group_column={NO_GROUPS}"
            )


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
