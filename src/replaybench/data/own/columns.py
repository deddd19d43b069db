"""Which column of a table is what."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow.compute as pc

from replaybench.data.dataset import ReadOptions
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.numbers import as_numbers, holds_numbers
from replaybench.data.formats.table import Column, Table, Texts, is_missing, plain_name
from replaybench.data.own.listed import names_images
from replaybench.errors import ReplayBenchError

_CLEAR_LABEL_NAMES = ("label", "labels", "class", "target", "fine_label")
_WEAK_LABEL_NAMES = ("y", "category")  # These may be a coordinate or a feature, so the clear names come first.
LABEL_NAMES = _CLEAR_LABEL_NAMES + _WEAK_LABEL_NAMES
_ID_NAME = re.compile(r"(.*[_.])?(id|idx|uuid)|unnamed:_\d+|row_?(id|num|number|no)|#")
_ID_UNLESS_MEASURED = re.compile(r"index|row|no\.?|nr\.?")  # NO is a gas too.
_HINT_OF_ID = re.compile(r".*(id|(?<![a-z])(no|nr|key|code)\.?|number|serial)|id_.*")
_FEWEST_COUNTED_ROWS = 6
_MOST_CATEGORIES = 100
_MOST_LISTED = 100

DROPPED, IDENTIFIER, OTHER_LABEL = "left out by drop_columns", "left out: an identifier", "left out: another label"
EMPTY, WORDS, UNUSED = "left out: empty", "left out: text", "left out"
ONE_HOT, SUSPECT = "feature, one-hot", "feature, but looks like an identifier"


class Roles:
    """Each column's role. What the user named comes first, then what the names say, then what the cells show."""

    def __init__(self, table: Table, options: ReadOptions, holds_images: bool) -> None:
        self.table, self.options, self.holds_images = table, options, holds_images
        self.given: dict[int, str] = {}  # In the order in which they were named.
        self._give_named("drop_columns", options.drop_columns or (), DROPPED)
        self._give_named("text_column", options.text_column or (), "text")
        self._give_named("task_column", [options.task_column] if options.task_column else (), "task")
        if options.label_column is not None:
            self._give_named("label_column", self._label_names(options.label_column), "label")
        for role in ("task", "split", "level"):
            if not self.columns(role):
                self._give_one(role, self._called(role), f"could each be the {role}")
        if not holds_images and not options.text_column:
            paths = [index for index in self.free() if is_image_name(table.value(0, index))]
            self._give_one("image", paths or self._bare_image_names(), "each name images")
        if options.label_column is None:
            self.give(self._find_labels(), "label")

    def columns(self, *roles: str) -> list[int]:
        return [index for index, role in self.given.items() if role in roles]

    def free(self) -> list[int]:
        return [index for index in range(len(self.table.names)) if index not in self.given]

    def give(self, columns: Sequence[int], role: str) -> None:
        self.given |= dict.fromkeys(columns, role)

    def listed(self, columns: Sequence[int]) -> str:
        shown = [repr(self.table.names[index]) for index in columns]
        return ", ".join(shown if len(shown) <= 8 else [*shown[:4], "...", *shown[-3:]])

    def described(self) -> tuple[tuple[str, str], ...]:
        """Each column with its role. In a wide table, neighbours with one role are listed as one."""
        pairs = [(name, self.given[index]) for index, name in enumerate(self.table.names)]
        if len(pairs) <= _MOST_LISTED:
            return tuple(pairs)
        runs = [([name for name, _ in run], role) for role, run in groupby(pairs, key=lambda pair: pair[1])]
        return tuple((names[0] + (f" to {names[-1]}" if len(names) > 1 else ""), role) for names, role in runs)

    def settle_inputs(self, table: Table) -> None:
        """Give every remaining column its role. `table` holds the rows of all the files."""
        if self._has_input():
            self.give(self.free(), UNUSED)
        for index in self.free():
            column = table.columns[index]
            if _has_id_name(self.table, index) or _counts_rows(self.table.columns[index]):
                self.given[index] = IDENTIFIER
            elif plain_name(table.names[index]) in (*_CLEAR_LABEL_NAMES, "coarse_label"):
                self.given[index] = OTHER_LABEL
            elif holds_numbers(column):
                self.given[index] = SUSPECT if _may_identify(table.names[index], column) else "feature"
            elif self.options.categories == "one-hot" and is_category(column):
                self.given[index] = ONE_HOT
            else:
                self.given[index] = EMPTY if is_missing(column).all() else WORDS
        if self._has_input() or self.columns("feature", SUSPECT, ONE_HOT):
            return
        words = self.columns(WORDS)
        texts = [index for index in words if plain_name(table.names[index]) == "text"] or words
        if len(texts) != 1:
            remedy = "; choose a text with --set text_column=NAME, or use categories with --set categories=one-hot"
            found = f"has no numbers, but text in {self.listed(texts)}{remedy}"
            raise self._fault(found if texts else "has no column of image paths, texts or numbers besides ids")
        self.give(words, UNUSED)
        self.give(texts, "text")

    def _has_input(self) -> bool:
        return self.holds_images or bool(self.columns("image", "text"))

    def _fault(self, fault: str) -> ReplayBenchError:
        return ReplayBenchError(f"{self.table.paths[0]}: {fault}")

    def _called(self, *names: str) -> list[int]:
        return [index for index in self.free() if plain_name(self.table.names[index]) in names]

    def _named(self, name: str) -> list[int]:
        """The columns of that name, or else those of the vector of that name."""
        names = self.table.names
        exact = [index for index, other in enumerate(names) if other == name]
        found = exact or [index for index, other in enumerate(names) if plain_name(other) == plain_name(name)]
        if len(found) > 1 and name not in (self.options.drop_columns or ()):
            raise self._fault(f"has several columns called {name!r}")
        return found or [index for index, other in enumerate(names) if other.startswith(f"{name}[")]

    def _label_names(self, setting: str) -> list[str]:
        return [setting] if self._named(setting) else [name.strip() for name in setting.split(",")]

    def _give_named(self, setting: str, names: Sequence[str], role: str) -> None:
        for name in names:
            found = self._named(name) or {"first": [0], "last": [len(self.table.names) - 1]}.get(name)
            if not found:
                everything = self.listed(range(len(self.table.names)))
                raise self._fault(f"has no column {name!r} among {everything}; choose with --set {setting}=NAME")
            if any(index in self.given for index in found):
                raise self._fault(f"{setting} names the column {name!r}, which is already named for another use")
            self.give(found, role)

    def _give_one(self, role: str, columns: list[int], fault: str) -> None:
        if len(columns) > 1:
            raise self._fault(f"the columns {self.listed(columns)} {fault}; leave one out with --set drop_columns=NAME")
        self.give(columns, role)

    def _spare(self) -> list[int]:
        return [index for index in self.free() if not _has_id_name(self.table, index)]

    def _bare_image_names(self) -> list[int]:
        """Names without an extension. Beside features they are only ids, unless a size shows that images are meant."""
        table, labels = self.table, self._called(*LABEL_NAMES)
        for index in [index for index in self.free() if index not in labels][:3]:
            others = (other for other in self._spare() if other != index and other not in labels)
            has_label = bool(labels or self.columns("label"))
            if not self.options.image_size and has_label and any(holds_numbers(table.columns[i]) for i in others):
                continue
            cells = [table.value(row, index) for row in range(min(20, len(table.lines)))]
            if len(set(cells)) >= len(cells) / 2 and names_images(table.paths[0], cells):
                return [index]
        return []

    def _find_labels(self) -> list[int]:
        table, target, spare = self.table, self.options.target, self._spare()
        tags = ("tags",) if target == "multi-label" else ()
        found = self._called(*_CLEAR_LABEL_NAMES) or self._called(*_WEAK_LABEL_NAMES, *tags)
        if found == self._called("y") != [] and len(spare) > 2 and not (target or self._has_input()):
            # In a table of x, y and species, y is a coordinate.
            words = [index for index in spare if index not in found and not holds_numbers(table.columns[index])]
            found += [index for index in words if is_category(table.columns[index])]
        if len(found) > 1:
            listed = " and ".join(repr(table.names[index]) for index in found)
            raise self._fault(f"the columns {listed} could each be the label; choose one with --set label_column=NAME")
        vectors = [index for index in spare if table.names[index].partition("[")[0] in (*LABEL_NAMES, *tags)]
        if found or vectors or (self._has_input() and len(spare) == 1):
            return found or vectors or spare
        flags = [index for index in spare if _is_flag(table.columns[index])]
        only_flags = len(flags) > 1 and (
            self._has_input() or not any(holds_numbers(table.columns[i]) for i in {*spare} - {*flags})
        )
        if target == "multi-label" and only_flags and (self._has_input() or len(flags) < len(spare)):
            return flags
        classes = [] if target else _one_hot(table, flags)
        if classes and not self._has_rival(classes, spare):
            return classes
        advice = "choose one with --set label_column=NAME (or first, or last)"
        if classes:
            named = ",".join(table.names[index] for index in classes)
            advice = f"if {self.listed(classes)} are the classes, use --set label_column={named!r}; else name another"
        elif target == "multi-label":
            advice = "name a column of tags, or several of 0 and 1, with --set label_column=NAME,NAME"
        elif only_flags and not target:
            advice = f"choose one with --set label_column=NAME, or {self.listed(flags)} with --set target=multi-label"
        raise self._fault(f"has no column called label among {self.listed(range(len(table.names)))}; {advice}")

    def _has_rival(self, classes: list[int], spare: list[int]) -> bool:
        """Whether one-hot columns may only encode a feature, such as `sex_f` and `sex_m`, beside the real label."""
        stems = {plain_name(self.table.names[index]).partition("_")[0] for index in classes}
        if self._has_input() or stems <= {*LABEL_NAMES}:
            return False
        others = [self.table.columns[index] for index in spare if index not in classes]
        like_dummies = len(stems) == 1 or len(classes) == 2
        return len(others) > 1 and any(
            (like_dummies and is_category(other, 20)) or _is_flag(other) if holds_numbers(other) else is_category(other)
            for other in others
        )


def is_category(column: Column, most: int = _MOST_CATEGORIES) -> bool:
    """Few distinct values, of which some recur."""
    present = column[~is_missing(column)]
    # The first rows rule most columns out, and save counting a million names.
    return all(_kinds(cells) <= min(most, len(present) - 1) for cells in (present[:10_000], present))


def _kinds(column: Column) -> int:
    return len(column.values.unique() if isinstance(column, Texts) else np.unique(column))


def _is_flag(column: Column) -> bool:
    first = as_numbers(column[:8], "point")
    if not (np.isin(first, (0, 1)) | np.isnan(first)).all():
        return False
    values = as_numbers(column, "point")[~is_missing(column)]
    return len(values) > 0 and bool(np.isin(values, (0, 1)).all())


def _one_hot(table: Table, flags: list[int]) -> list[int]:
    """The last, or else the first, of the 0/1 columns, if they have exactly one 1 in every row."""
    for ordered in (flags[::-1], flags):
        total = np.zeros(len(table.lines))
        found: list[int] = []
        for count, index in enumerate(ordered, 1):
            total += as_numbers(table.columns[index], "point")
            if (total > 1).any():
                break
            found = ordered[:count] if count > 1 and total.any() and not (total == 0).any() else found
        if found:
            return sorted(found)
    return []


def _has_id_name(table: Table, index: int) -> bool:
    """In a table sorted by class, an id would give the label away."""
    name = table.names[index]
    if not name:
        return index == 0  # The index column of pandas and R.
    words = plain_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", name))
    if _ID_UNLESS_MEASURED.fullmatch(words):
        point, comma = (as_numbers(table.columns[index], decimal) for decimal in ("point", "comma"))
        # Row 1,001 has no fraction, nor has row 1.001 between semicolons.
        grouped = np.isnan(point) | ((table.delimiter == ";") & np.isfinite(comma) & (comma > point))
        return not _has_fractions(np.where(grouped, comma, point))
    return bool(_ID_NAME.fullmatch(words))


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers[np.isfinite(numbers)] % 1).any())


def _counts_rows(column: Column) -> bool:
    if isinstance(column, Texts):
        if len(column.values) < len(column) or not pc.all(pc.ascii_is_decimal(column.values)).as_py():
            return False
        column = column.values.filter(pc.less(pc.binary_length(column.values), 19)).cast("int64").to_numpy()
    return (
        len(column) >= _FEWEST_COUNTED_ROWS
        and column.dtype.kind in "iu"
        and bool((np.diff(np.sort(column)) == 1).all())
    )


def _may_identify(name: str, column: Column) -> bool:
    """Whole numbers that hardly repeat, or fairly many under a name such as `customerid` or `Serial No.`."""
    if _has_fractions(as_numbers(column[:8], "point")):
        return False
    numbers = as_numbers(column, "point")
    count = 0 if _has_fractions(numbers) else len(np.unique(numbers[np.isfinite(numbers)]))
    if _HINT_OF_ID.fullmatch(plain_name(name)):
        return count > min(20, len(column) / 2)
    return len(column) >= 30 and count >= 0.9 * len(column)
