"""Cutting a data set into a stream of tasks."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.random import Generator

from replaybench.data.dataset import TEST, TRAIN, VALIDATION, Dataset
from replaybench.data.parts import fixed_draws, held_out
from replaybench.data.repeats import MOVES, repeated
from replaybench.errors import ReplayBenchError, check_name
from replaybench.randomness import Streams
from replaybench.spec import Spec

RAVEN_ORDERS = {
    1: ("Center", "Out-InCenter", "Left-Right", "Up-Down", "2x2Grid", "3x3Grid", "Out-InGrid"),
    2: ("Up-Down", "Center", "Out-InCenter", "Out-InGrid", "3x3Grid", "2x2Grid", "Left-Right"),
    3: ("2x2Grid", "Left-Right", "Out-InGrid", "Up-Down", "3x3Grid", "Center", "Out-InCenter"),
}


@dataclass(frozen=True)
class Task:
    """Rows of the data set, `as_streamed`.

    `train` is in the order of arrival, and `test` is whichever part the run is evaluated on.
    """

    name: str
    classes: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


_repeated = lru_cache(maxsize=2)(repeated)


def as_streamed(dataset: Dataset, settings: Spec) -> Dataset:
    """The data set as this run's tasks show it. Nothing is copied but labels."""
    if settings.scenario in MOVES:
        return _repeated(dataset, settings.scenario, settings.task_count, settings.seed)
    if settings.scenario != "shared-labels":
        return dataset
    order = _class_order(dataset, settings, Streams(settings.seed).at("split"))
    size, left_over = divmod(len(order), settings.task_count)
    if left_over or size < 2:
        raise ReplayBenchError(
            f"shared-labels needs equally many classes in every task, and two or more; "
            f"{dataset.name} has {len(order)} for {settings.task_count} tasks"
        )
    names = tuple(f"class {place + 1} of its task" for place in range(size))
    return replace(dataset, y=(np.argsort(order) % size)[dataset.y], class_names=names)


def make_tasks(dataset: Dataset, settings: Spec) -> list[Task]:
    if isinstance(settings.tasks, list) and settings.scenario != "class":
        raise ReplayBenchError(f"a class count for each task needs the class scenario, not {settings.scenario}")
    streams, streamed = Streams(settings.seed), as_streamed(dataset, settings)
    part = _with_validation(dataset, settings.validation)
    if settings.scenario in MOVES:
        members = [(name, np.ones(len(part), bool)) for name in streamed.task_names]
    else:
        members = _CUTS.get(settings.scenario, _by_domain)(dataset, part, settings, streams.at("split"))
    if settings.shuffle_tasks != "none":
        fixed = int(settings.shuffle_tasks == "later")
        members[fixed:] = [members[fixed + at] for at in streams.at("task order").permutation(len(members) - fixed)]
    hands = dealt(dataset, part, len(members), Streams(0).at("pooled test")) if settings.pooled_test else None
    tasks, limits = [], {"samples_per_task": settings.samples_per_task, "test_per_task": settings.test_per_task}
    kept = None
    if settings.scenario == "blurry" and settings.blur == "si-blurry" and settings.samples_per_task != "all":
        # Si-Blurry's tasks are meant to differ in size, so each keeps the same share of its samples.
        kept = settings.samples_per_task * settings.task_count / (part == TRAIN).sum()
        limits["samples_per_task"] = "all"
    for number, (name, member) in enumerate(members):
        held = member if hands is None else hands == number
        train = np.flatnonzero(member & (part == TRAIN))
        validation, test = (np.flatnonzero(held & (part == which)) for which in (VALIDATION, TEST))
        test = test if settings.evaluate_on == "test" else validation
        for rows, which in ((train, "training"), (test, settings.evaluate_on)):
            if not len(rows):
                cause = "" if dataset.groups is None else ", with its groups kept whole (see group_column)"
                raise ReplayBenchError(f"task {number + 1} ({name}) of {dataset.name} has no {which} samples{cause}")
        train = streams.at("order", number).permutation(train)
        train = _at_most(train, math.ceil(kept * len(train)) if kept else settings.samples_per_task)
        test, first_row = Streams(0).at("test subset").permutation(test), 0
        if settings.scenario in MOVES:
            first_row = number * len(part)
            if settings.test_per_task != "all":  # Tasks take the images in turn, so that together they cover more.
                test = np.roll(test, -number * settings.test_per_task)
        train, test = in_order(dataset, train, settings.order), np.sort(_at_most(test, settings.test_per_task))
        classes = np.unique(streamed.y[: len(member)][member])
        tasks.append(Task(name, classes, train + first_row, validation + first_row, test + first_row))
    for setting, sizes in (
        ("samples_per_task", [len(t.train) for t in tasks]),
        ("test_per_task", [len(t.test) for t in tasks]),
    ):
        if (limit := limits[setting]) not in ("all", max(sizes)):
            raise ReplayBenchError(f"{setting} is {limit}, but the largest task has only {max(sizes)} such samples")
    return tasks


def in_order(dataset: Dataset, rows: np.ndarray, order: str) -> np.ndarray:
    if order == "shuffled":
        return rows
    if order == "given":
        return np.sort(rows)
    if dataset.level is None:
        raise ReplayBenchError(f"--order {order} needs difficulty levels, which {dataset.name} lacks; "
                               "--scenario factors adds them to any image set")  # fmt: skip
    levels = dataset.level[rows].astype(np.int64)
    return rows[np.argsort(levels if order == "easy-first" else -levels, kind="stable")]


def dealt(dataset: Dataset, part: np.ndarray, hands: int, rng: Generator) -> np.ndarray:
    """Deals the samples like cards, and gives each one's hand, from 0 to hands - 1.

    Every class of every part is spread evenly over the hands, and a group is never divided.
    """
    groups = np.arange(len(part)) if dataset.groups is None else dataset.groups
    _, first, groups, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    keys = part[first].astype(np.int64) * len(dataset.class_names) + dataset.y[first]
    shuffled = rng.permutation(len(keys))
    # Groups of similar size are dealt one after another, so that every hand gets its share of the large ones.
    size_classes = np.frexp(sizes)[1]
    hand = np.empty(len(keys), np.int64)
    hand[shuffled[np.lexsort((size_classes[shuffled], keys[shuffled]))]] = np.arange(len(keys)) % hands
    return hand[groups]


def _at_most(rows: np.ndarray, limit: int | Literal["all"]) -> np.ndarray:
    return rows if limit == "all" else rows[:limit]


def _with_validation(dataset: Dataset, share: float) -> np.ndarray:
    """The same samples are held out for every seed, so no seed trains on another's validation data."""
    if not share:
        return dataset.part
    part, rows = dataset.part.copy(), Streams(0).at("validation").permutation(np.flatnonzero(dataset.part == TRAIN))
    keys = dataset.y[rows] + (0 if dataset.task is None else dataset.task[rows].astype(np.int64) * len(dataset.y))
    if dataset.groups is not None:
        draws = fixed_draws("validation", len(rows))
        part[rows[held_out(keys, dataset.groups[rows], share, draws)]] = VALIDATION
        return part
    by_key = np.argsort(keys, kind="stable")
    for members in np.split(rows[by_key], np.flatnonzero(np.diff(keys[by_key])) + 1):
        part[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = VALIDATION
    return part


Members = list[tuple[str, np.ndarray]]  # Each task's name, and whether each row is in it.


def _by_class(dataset: Dataset, part: np.ndarray, settings: Spec, rng: Generator) -> Members:
    order, counts = _class_order(dataset, settings, rng), settings.tasks
    if isinstance(counts, list) and sum(counts) != len(order):
        raise ReplayBenchError(f"tasks adds up to {sum(counts)} classes, but {dataset.name} has {len(order)}")
    splits = np.array_split(order, np.cumsum(counts)[:-1] if isinstance(counts, list) else counts)
    return [(_task_name(dataset, split), np.isin(dataset.y, split)) for split in splits]


def _blurred(dataset: Dataset, part: np.ndarray, settings: Spec, rng: Generator) -> Members:
    order = _class_order(dataset, settings, rng)
    home, task = placed(dataset.y, part == TRAIN, order, settings, rng)
    # Metrics are means over tasks, so every task is tested on equally many classes, even if it trains on more.
    groups = np.array_split(order[np.argsort(home[order], kind="stable")], settings.task_count)
    members = (np.where(part == TRAIN, task == at, np.isin(dataset.y, group)) for at, group in enumerate(groups))
    return [(_task_name(dataset, group), member) for group, member in zip(groups, members, strict=True)]


def _class_order(dataset: Dataset, settings: Spec, rng: Generator) -> np.ndarray:
    names, tasks = dataset.class_names, settings.task_count
    if tasks > len(names):
        raise ReplayBenchError(f"cannot split the {len(names)} classes of {dataset.name} into {tasks} tasks")
    if isinstance(settings.class_order, list):
        for name in settings.class_order:
            check_name("class", name, names)
        if sorted(settings.class_order) != sorted(names):
            raise ReplayBenchError(f"class_order must name each of the {len(names)} classes exactly once")
        return np.array([names.index(name) for name in settings.class_order])
    return rng.permutation(len(names)) if settings.class_order == "seeded" else np.arange(len(names))


def _task_name(dataset: Dataset, labels: np.ndarray) -> str:
    classes = [dataset.class_names[label] for label in labels]
    return ", ".join(classes) if len(classes) <= 3 else f"{classes[0]} and {len(classes) - 1} more"


def _by_instance(dataset: Dataset, part: np.ndarray, settings: Spec, rng: Generator) -> Members:
    hand = dealt(dataset, part, settings.task_count, rng)
    return [(f"part {number + 1}", hand == number) for number in range(settings.task_count)]


def _by_domain(dataset: Dataset, part: np.ndarray, settings: Spec, rng: Generator) -> Members:
    names = dataset.task_names
    if dataset.task is None:
        raise ReplayBenchError(
            f"{dataset.name} has no domains or task column; --scenario factors adds four to images, "
            "and --scenario shared-labels makes domains of groups of classes"
        )
    if settings.task_count > len(names):
        raise ReplayBenchError(f"{dataset.name} has {len(names)} tasks, not {settings.tasks}")
    if dataset.is_raven:
        names = RAVEN_ORDERS[settings.seed % 3 + 1 if settings.task_order == "by-seed" else settings.task_order]
    return [(name, dataset.task == dataset.task_names.index(name)) for name in names[: settings.task_count]]


_CUTS = {"class": _by_class, "shared-labels": _by_class, "blurry": _blurred, "instance": _by_instance}


def placed(
    labels: np.ndarray, is_training: np.ndarray, order: np.ndarray, spec: Spec, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's home task, and each sample's task. Only training samples of the blurry classes leave home.

    These are i-Blurry (Koh et al., 2022) and Si-Blurry (Moon et al., 2023), but without dropping any class.
    """
    tasks, n_disjoint = spec.task_count, round(spec.disjoint_share * len(order))
    is_even, home = spec.blur == "i-blurry", np.empty(len(order), np.int64)
    home[order] = np.arange(len(order)) % tasks if is_even else _uneven_homes(n_disjoint, len(order), tasks, rng)
    task = home[labels]
    rows = rng.permutation(np.flatnonzero(is_training & np.isin(labels, order[n_disjoint:])))
    if is_even:
        pool = _first_of_each(rows, labels, np.bincount(labels[rows], minlength=len(order)) * spec.blurry_share)
        task[pool] = rng.permutation(np.arange(len(pool)) % tasks)
    else:
        # Shuffling the tasks of these samples keeps every task's size.
        pool = _first_of_each(rows, task, _cut(round(spec.blurry_share * len(rows)), tasks, rng))
        task[pool] = rng.permutation(task[pool])
    return home, task


def _uneven_homes(n_disjoint: int, n_classes: int, tasks: int, rng: Generator) -> np.ndarray:
    homes = np.concatenate([np.arange(tasks).repeat(_cut(n, tasks, rng)) for n in (n_disjoint, n_classes - n_disjoint)])
    # A task with no home class would be empty, so it takes a class from the task that has most.
    for empty in np.setdiff1d(np.arange(tasks), homes):
        homes[rng.choice(np.flatnonzero(homes == np.bincount(homes).argmax()))] = empty
    return homes


def _cut(n: int, parts: int, rng: Generator) -> np.ndarray:
    """Random sizes that add up to n."""
    return np.diff(np.sort(rng.integers(max(1, n), size=parts - 1)), prepend=0, append=n)


def _first_of_each(rows: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(groups[rows], kind="stable")]
    place = np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])
    return rows[place < np.round(counts)[groups[rows]]]
