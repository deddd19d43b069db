"""What every reader returns."""

import hashlib
import json
import mmap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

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
    target: Literal["next-token", "regression", "multi-label"] | None = None  # None is classes.
    encoding: str | None = None
    worksheet: str | None = None
    feature_columns: tuple[str, ...] | None = None
    group_column: str | None = None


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
    target: Literal["class", "next-token", "regression", "multi-label"] = "class"
    targets: np.ndarray | None = None  # Float32 (N, K), for regression and multi-label.
    target_names: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()  # Each column of a table, with its role.
    notes: tuple[str, ...] = ()  # What the reader decided on its own, for the user to see.
    # Rows with one number belong to one entity, or are copies of each other. None where every row stands alone.
    groups: np.ndarray | None = None
    checksum: str = ""
    folder: Path | None = field(default=None, repr=False)  # The cache entry that maps `x`, if any.

    def __post_init__(self) -> None:
        self.checksum = self.checksum or self._content_checksum()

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
