"""What every reader takes and returns."""

import hashlib
import json
import mmap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from replaybench.data.intake import Intake
from replaybench.errors import ReplayBenchError, check_name

if TYPE_CHECKING:
    from replaybench.targets import Target

TRAIN, VALIDATION, TEST = 0, 1, 2
_BLOCK_BYTES = 1 << 22
_KEEP_MAPPED_BYTES = 1 << 29


@dataclass(frozen=True)
class ReadOptions:
    """The settings that change how a source is read. None leaves the choice to the reader."""

    root: str | None = None
    image_size: int | None = None
    label_column: str | None = None
    channels: Literal["first", "last"] | None = None
    decimal: Literal["point", "comma"] | None = None
    per_configuration: int | None = None
    header: bool | None = None
    missing: Literal["fill", "drop"] | None = None
    categories: Literal["drop", "one-hot"] | None = None
    drop_columns: tuple[str, ...] | None = None
    text_column: tuple[str, ...] | None = None
    task_column: str | None = None
    target: str | None = None  # A name in `TARGETS`. None means plain classes.
    encoding: str | None = None
    worksheet: str | None = None
    feature_columns: tuple[str, ...] | None = None
    group_column: str | None = None

    @property
    def classless_target(self) -> "Target | None":
        """The target, whose declarations say how to read the labels. None if the labels are classes."""
        if self.target is None:
            return None
        from replaybench.targets import TARGETS  # This loads torch, which reading plain classes does not need.

        check_name("target", self.target, TARGETS)
        return None if TARGETS[self.target].has_classes else TARGETS[self.target]

    @property
    def wants_tags(self) -> bool:
        return bool((target := self.classless_target) and target.has_tags)

    @property
    def wants_plain_text(self) -> bool:
        return bool((target := self.classless_target) and target.is_sequence)


def allow_only(options: ReadOptions, source: object, *usable: str) -> None:
    """Refuses the options that this source would ignore. All labelled sources take `group_column`."""
    usable += ("root",) if options.wants_plain_text else ("root", "group_column")
    for name, value in asdict(options).items():
        if value is not None and name not in usable:
            value = ",".join(value) if isinstance(value, tuple) else str(value).lower() if name == "header" else value
            option = "--image-size" if name == "image_size" else f"--set {name}={value}"
            raise ReplayBenchError(f"{option} does not apply to {source}")


@dataclass(eq=False)
class Dataset:
    """All samples of all parts in one array, so a row number identifies a sample.

    `x` is uint8 (N, C, H, W) with C of 1 or 3 for images, float32 (N, D) for features, and uint8 (N, 16, H, W)
    with a white background for puzzles. Text is (N,) fixed-width UTF-8 bytes, and tokens are int32 (N, L), filled up
    on the right with -1. `y`, `task` and `level` count from 0; level 0 is the easiest. A missing feature is NaN.

    Where the target is not a class, `y` and `class_names` only group the samples, and repeat `task` and `task_names`.
    """

    name: str
    kind: Literal["images", "features", "puzzles", "text", "tokens"]
    x: np.ndarray
    y: np.ndarray
    part: np.ndarray
    class_names: tuple[str, ...]
    task: np.ndarray | None = None
    task_names: tuple[str, ...] = ()
    level: np.ndarray | None = None
    target: str = "class"  # A name in `TARGETS`.
    targets: np.ndarray | None = None  # Float32 (N, K), where the labels are rows of numbers.
    target_names: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()  # Each column of a table, with its role.
    notes: tuple[str, ...] = ()  # The choices that the reader made, for the user to see.
    # Rows with the same number belong to one entity, or are copies of each other. None if there are no such rows.
    groups: np.ndarray | None = None
    intake: Intake = field(default_factory=Intake)
    checksum: str = ""
    folder: Path | None = field(default=None, repr=False)  # The cache entry that maps `x`, if any.

    def __post_init__(self) -> None:
        self.checksum = self.checksum or self._content_checksum()

    @property
    def has_classes(self) -> bool:
        return self.target == "class" or ReadOptions(target=self.target).classless_target is None

    @property
    def has_validation(self) -> bool:
        return bool((self.part == VALIDATION).any())

    @property
    def is_raven(self) -> bool:
        return self.kind == "puzzles" and self.name.startswith("raven")

    @property
    def is_small_and_grey(self) -> bool:
        return self.kind == "images" and self.x.shape[1] == 1 and max(self.x.shape[2:]) <= 32

    @property
    def is_training(self) -> np.ndarray:
        return self.part == TRAIN

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        """A copy of some samples."""
        samples = np.asarray(self.x)[rows]
        if isinstance(rows, slice):
            samples = samples.copy()
        # Touched pages of a large map would otherwise count as this process's memory until it ends.
        if self.x.nbytes > _KEEP_MAPPED_BYTES and isinstance(self.x.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.x.base.madvise(mmap.MADV_DONTNEED)
        return samples

    def _content_checksum(self) -> str:
        digest = hashlib.sha256(json.dumps([self.kind, self.x.shape, self.class_names, self.task_names]).encode())
        for column in (self.y, self.part, self.task, self.level):
            digest.update(b"none" if column is None else np.ascontiguousarray(column, "<i8").data)
        if self.groups is not None:
            digest.update(b"groups" + self.groups.astype("<i8").tobytes())
        if self.target != "class":
            digest.update(json.dumps([self.target, self.target_names]).encode())
            digest.update(b"" if self.targets is None else self.targets.astype("<f4").tobytes())
        block = max(1, _BLOCK_BYTES * len(self.x) // max(1, self.x.nbytes))
        for start in range(0, len(self.x), block):
            digest.update(self.take(slice(start, start + block)).data)
        return digest.hexdigest()
