"""Which column of a table is what."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from replaybench.data.dataset import ReadOptions
from replaybench.data.entities import NO_GROUPS, ONLY_COPIES
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.numbers import as_numbers, holds_numbers
from replaybench.data.formats.table import Table, plain_name
from replaybench.data.user.column_kinds import (
    has_few_values,
    is_flag,
)
from replaybench.data.user.identifiers import has_id_name
from replaybench.data.user.listed import names_images
from replaybench.errors import ReplayBenchError

CLEAR_LABEL_NAMES = ("label", "labels", "class", "target", "fine_label")
_WEAK_LABEL_NAMES = ("y", "category")  # These may also name a coordinate or a feature, so clear names come first.
LABEL_NAMES = CLEAR_LABEL_NAMES + _WEAK_LABEL_NAMES
_MOST_LISTED = 100

DROPPED, IDENTIFIER, OTHER_LABEL = "left out by drop_columns", "left out: an identifier", "left out: another label"
EMPTY, WORDS, UNUSED = "left out: empty or constant", "left out: text", "left out"
FEATURE, ONE_HOT = "feature", "feature, one-hot"


class Roles:
    """Each column's role. What the user named comes first, then what the names say, then what the cells show."""

    def __init__(self, table: Table, options: ReadOptions, holds_images: bool) -> None:
        self.table, self.options, self.holds_images = table, options, holds_images
        self.given: dict[int, str] = {}  # In the order in which they were named.
        self._give_named("drop_columns", options.drop_columns or (), DROPPED)
        self._give_named("feature_columns", options.feature_columns or (), FEATURE)
        self._give_named("text_column", options.text_column or (), "text")
        self._give_named("task_column", [options.task_column] if options.task_column else (), "task")
        if options.label_column is not None:
            self._give_named("label_column", self._label_names(options.label_column), "label")
        self.group = self._give_group(options.group_column)
        for role in ("task", "split", "level"):
            if not self.columns(role):
                self._give_one(role, self._called(role), f"could each be the {role}")
        if not (holds_images or options.text_column or options.feature_columns):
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

    def has_input(self) -> bool:
        return self.holds_images or bool(self.columns("image", "text"))

    def fault(self, fault: str) -> ReplayBenchError:
        return ReplayBenchError(f"{self.table.paths[0]}: {fault}")

    def _called(self, *names: str) -> list[int]:
        return self.called_among(self.free(), *names)

    def called_among(self, columns: list[int], *names: str) -> list[int]:
        return [index for index in columns if plain_name(self.table.names[index]) in names]

    def _named(self, name: str) -> list[int]:
        """The columns of that name, or else those of the vector of that name."""
        names = self.table.names
        exact = [index for index, other in enumerate(names) if other == name]
        found = exact or [index for index, other in enumerate(names) if plain_name(other) == plain_name(name)]
        if len(found) > 1 and name not in (self.options.drop_columns or ()):
            raise self.fault(f"has several columns called {name!r}")
        return found or [index for index, other in enumerate(names) if other.startswith(f"{name}[")]

    def _label_names(self, setting: str) -> list[str]:
        return [setting] if self._named(setting) else [name.strip() for name in setting.split(",")]

    def found(self, setting: str, name: str) -> list[int]:
        found = self._named(name) or {"first": [0], "last": [len(self.table.names) - 1]}.get(name)
        if not found:
            everything = self.listed(range(len(self.table.names)))
            raise self.fault(f"has no column {name!r} among {everything}; choose with --set {setting}=NAME")
        return found

    def named_features(self) -> set[int]:
        return {index for name in self.options.feature_columns or () for index in self.found("feature_columns", name)}

    def _give_named(self, setting: str, names: Sequence[str], role: str) -> None:
        for name in names:
            found = self.found(setting, name)
            if any(index in self.given for index in found):
                raise self.fault(f"{setting} names the column {name!r}, which is already named for another use")
            self.give(found, role)

    def _give_group(self, name: str | None) -> int | None:
        if name is None or name in (NO_GROUPS, ONLY_COPIES):
            return None
        index = self.found("group_column", name)[0]
        if self.given.setdefault(index, "group") not in ("group", FEATURE, DROPPED):
            raise self.fault(f"group_column names the column {name!r}, which is already named for another use")
        return index

    def _give_one(self, role: str, columns: list[int], fault: str) -> None:
        if len(columns) > 1:
            raise self.fault(f"the columns {self.listed(columns)} {fault}; leave one out with --set drop_columns=NAME")
        self.give(columns, role)

    def _spare(self) -> list[int]:
        return [index for index in self.free() if not has_id_name(self.table, index)]

    def _bare_image_names(self) -> list[int]:
        """The column that names images without their extensions.

        Beside features and a label, such a column is taken for ids, unless --image-size shows that images are meant.
        """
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
        table, target, spare = self.table, self.options.classless_target, self._spare()
        tags = ("tags",) if self.options.wants_tags else ()
        found = self._called(*CLEAR_LABEL_NAMES) or self._called(*_WEAK_LABEL_NAMES, *tags)
        if found == self._called("y") != [] and len(spare) > 2 and not (target or self.has_input()):
            # In a table of x, y and species, y is a coordinate. So a column of categories makes the label ambiguous.
            words = [index for index in spare if index not in found and not holds_numbers(table.columns[index])]
            found += [index for index in words if has_few_values(table.columns[index])]
        if len(found) > 1:
            listed = " and ".join(repr(table.names[index]) for index in found)
            raise self.fault(f"the columns {listed} could each be the label; choose one with --set label_column=NAME")
        vectors = [index for index in spare if table.names[index].partition("[")[0] in (*LABEL_NAMES, *tags)]
        if found or vectors or (self.has_input() and len(spare) == 1):
            return found or vectors or spare
        flags = [index for index in spare if is_flag(table.columns[index])]
        only_flags = len(flags) > 1 and (
            self.has_input() or not any(holds_numbers(table.columns[i]) for i in {*spare} - {*flags})
        )
        if tags and only_flags and (self.has_input() or len(flags) < len(spare)):
            return flags
        classes = [] if target else _one_hot(table, flags)
        if classes and not self._has_rival(classes, spare):
            return classes
        advice = "choose one with --set label_column=NAME (or first, or last)"
        if classes:
            named = ",".join(table.names[index] for index in classes)
            advice = f"if {self.listed(classes)} are the classes, use --set label_column={named!r}; else name another"
        elif tags:
            advice = "name a column of tags, or several of 0 and 1, with --set label_column=NAME,NAME"
        elif only_flags and not target:
            advice = f"choose one with --set label_column=NAME, or {self.listed(flags)} with --set target=multi-label"
        raise self.fault(f"has no column called label among {self.listed(range(len(table.names)))}; {advice}")

    def _has_rival(self, classes: list[int], spare: list[int]) -> bool:
        """Whether one-hot columns may only encode a feature, such as `sex_f` and `sex_m`, beside the real label."""
        stems = {plain_name(self.table.names[index]).partition("_")[0] for index in classes}
        if self.has_input() or stems <= {*LABEL_NAMES}:
            return False
        others = [self.table.columns[index] for index in spare if index not in classes]
        like_dummies = len(stems) == 1 or len(classes) == 2
        return len(others) > 1 and any(
            (like_dummies and has_few_values(other, 20)) or is_flag(other)
            if holds_numbers(other)
            else has_few_values(other)
            for other in others
        )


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
