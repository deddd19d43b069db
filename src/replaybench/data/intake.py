"""How raw inputs became a data set's samples, so that a saved model can read new ones in the same way.

Saved models hold these classes as JSON, so a field that is added needs a default, and none may be renamed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class FeatureColumn:
    name: str
    occurrence: int = 0  # How many earlier columns have the same name.
    categories: tuple[str | None, ...] | None = None  # Each is a 0/1 feature, and None stands for a missing cell.
    is_blank: bool = False  # No training row had a value, so the feature is always 0.


@dataclass(frozen=True)
class TableForm:
    decimal: str = "point"
    delimiter: str | None = None
    encoding: str | None = None
    worksheet: str | None = None
    width_without_header: int | None = None  # None if the table names its columns.
    fills_gaps: bool = False


@dataclass(frozen=True)
class PixelForm:
    crops: bool = False  # Images of another shape are cut to fit, and not squashed.
    deep_white: int = 65535  # In 16-bit files.
    # For arrays: the values of black and of white, each once or for every channel, and their type and layout.
    levels: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    are_floats: bool = False
    channels: Literal["first", "last"] | None = None


@dataclass(frozen=True)
class ModelReference:
    name: str  # On the hub, or a folder's path.
    revision: str
    is_folder: bool


@dataclass(frozen=True)
class Intake:
    # The reader states these.
    columns: tuple[FeatureColumn, ...] = ()
    fields: tuple[str, ...] = ()  # The columns or keys that hold a whole sample. Several texts are joined.
    table: TableForm | None = None
    pixels: PixelForm = PixelForm()

    # `loading.load` adds these. The kind and shape are those that the reader gave.
    kind: str = ""
    shape: tuple[int, ...] = ()
    # If a pretrained model read images from their originals, their width and height, or None where these differ.
    original_size: tuple[int | None, int | None] | None = None
    encoder: ModelReference | None = None


def occurrences(names: Sequence[str]) -> list[int]:
    """For each name, how many equal ones come before it."""
    counters = defaultdict[str, Iterator[int]](itertools.count)
    return [next(counters[name]) for name in names]
