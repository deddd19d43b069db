"""Which column of a table is what."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from replaybench.data.dataset import ReadOptions
from replaybench.data.entities import NO_GROUPS, ONLY_COPIES, Identifiers, name_in_words
from replaybench.data.formats.images import is_image_name
from replaybench.data.formats.numbers import as_numbers, holds_numbers
from replaybench.data.formats.table import Table, plain_name
from replaybench.data.formats.vectors import refuse_lists_of_numbers
from replaybench.data.own.column_kinds import (
    MOST_CATEGORIES,
    are_equivalent,
    count_kinds,
    has_few_values,
    has_text_name,
    holds_phrases,
    is_category,
    is_flag,
    is_prose,
    value_codes,
)
from replaybench.data.own.identifiers import counts_rows, has_id_name, has_row_number_name, may_identify
from replaybench.data.own.listed import names_images
from replaybench.errors import ReplayBenchError

_CLEAR_LABEL_NAMES = ("label", "labels", "class", "target", "fine_label")
_WEAK_LABEL_NAMES = ("y", "category")  # These may be a coordinate or a feature, so the clear names come first.
LABEL_NAMES = _CLEAR_LABEL_NAMES + _WEAK_LABEL_NAMES
_PLACE_IN_VECTOR = re.compile(r".*\[\d+\]")
_MOST_LISTED = 100
_MOST_FEATURES_BESIDE_A_TEXT = 5
_FEWEST_ROWS_FOR_A_TWIN = 30  # In fewer, a feature may match the label by chance.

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

    def settle_inputs(self, table: Table) -> None:
        """Give every remaining column its role. `table` holds the rows of all the files."""
        for index in self.columns(FEATURE):
            self.given[index] = self._named_feature_role(table, index)
        for index in self.free():
            self.given[index] = self._role_by_cells(table, index)
        if not self._has_input() and (text := self._find_text(table)) is not None:
            self.given[text] = "text"
        if self._has_input():
            self.give(self.columns(FEATURE, ONE_HOT, WORDS), UNUSED)
            return
        for index in self.columns(WORDS):
            refuse_lists_of_numbers(table, index)
        self._refuse_twins_of_label(table)

    def identifiers(self, table: Table) -> Identifiers:
        """The column that `group_column` names, or else all that may tell which rows belong together."""
        found = [] if self.group is None else [self.group]
        if self.options.group_column is None:
            dropped = [index for index in self.columns(DROPPED) if self._identifies(table, index)]
            found = [i for i in (*self.columns(IDENTIFIER), *dropped) if not has_row_number_name(table, i)]
        return {table.names[index]: value_codes(table.columns[index]) for index in found}

    def _give_group(self, name: str | None) -> int | None:
        if name is None or name in (NO_GROUPS, ONLY_COPIES):
            return None
        index = self._found("group_column", name)[0]
        if self.given.setdefault(index, "group") not in ("group", FEATURE, DROPPED):
            raise self._fault(f"group_column names the column {name!r}, which is already named for another use")
        return index

    def _named_feature_role(self, table: Table, index: int) -> str:
        if holds_numbers(table.columns[index]):
            return FEATURE
        refuse_lists_of_numbers(table, index)
        if (kinds := count_kinds(table.columns[index])) > MOST_CATEGORIES:
            raise self._fault(
                f"feature_columns names {table.names[index]!r}, which has {kinds:,} different texts; a category may "
                f"have {MOST_CATEGORIES:,}, and --set text_column=NAME makes a text the sample"
            )
        return ONE_HOT

    def _identifies(self, table: Table, index: int) -> bool:
        name, column = table.names[index], table.columns[index]
        if _PLACE_IN_VECTOR.fullmatch(name):
            return False
        in_first_file = column if table.files[-1] == 0 else column[table.files == 0]  # Each may count from 1.
        return has_id_name(table, index) or counts_rows(in_first_file) or may_identify(name, column)

    def _role_by_cells(self, table: Table, index: int) -> str:
        column = table.columns[index]
        if self._is_other_label(table, index):
            return OTHER_LABEL
        if self._identifies(table, index):
            return IDENTIFIER
        if holds_numbers(column):
            return FEATURE
        if not np.ptp(value_codes(column)):
            return EMPTY
        is_used = self.options.categories != "drop" and is_category(column)
        return ONE_HOT if is_used and not is_prose(table.names[index], column) else WORDS

    def _is_other_label(self, table: Table, index: int) -> bool:
        """By its name alone, or as `label_text` and `species_code` spell the label out another way."""
        name, labels = name_in_words(table.names[index]), self.columns("label")
        if name in (*_CLEAR_LABEL_NAMES, "coarse_label"):
            return True
        stems = (*_CLEAR_LABEL_NAMES, name_in_words(table.names[labels[0]]))
        is_related = len(labels) == 1 and any(f"_{stem}_" in f"_{name}_" for stem in stems)
        return is_related and are_equivalent(table.columns[index], table.columns[labels[0]])

    def _find_text(self, table: Table) -> int | None:
        """The column that plainly is the sample, or None where the features are."""
        features, words = self.columns(FEATURE, ONE_HOT), self.columns(WORDS)
        asks_for_features = self.options.feature_columns or self.options.categories
        if features and (
            asks_for_features or any(_PLACE_IN_VECTOR.fullmatch(table.names[index]) for index in features)
        ):
            return None  # A vector beside a text is its embedding.
        if not words and features == self.columns(ONE_HOT) and len(features) == 1:
            return features[0] if holds_phrases(table.columns[features[0]]) else None
        prose = [index for index in words if is_prose(table.names[index], table.columns[index])]
        if not prose and (self.columns(FEATURE) or (features and not words)):
            return None
        texts = prose or words
        if not texts:
            raise self._fault(
                "has no column of image paths, texts or numbers besides identifiers; "
                "--set feature_columns=NAME uses one of those"
            )
        texts = [index for index in texts if plain_name(table.names[index]) == "text"] or texts
        if len(texts) == 1:
            is_named = has_text_name(table.names[texts[0]])
            if len(features) <= (_MOST_FEATURES_BESIDE_A_TEXT if is_named else 0):
                refuse_lists_of_numbers(table, texts[0])
                return texts[0]
        for index in texts:
            refuse_lists_of_numbers(table, index)
        named = ",".join(table.names[index] for index in texts[:4])
        other_way = f", or use {self.listed(features)} with --set drop_columns={named!r}" if features else ""
        raise self._fault(
            f"has text in {self.listed(texts)}; choose a text with --set text_column=NAME, "
            f"or several with commas{other_way}"
        )

    def _refuse_twins_of_label(self, table: Table) -> None:
        """Exports often hold the label twice, as a number and as a name."""
        labels = self.columns("label")
        if len(labels) > 1 or len(table.lines) < _FEWEST_ROWS_FOR_A_TWIN:
            return
        named = {index for name in self.options.feature_columns or () for index in self._found("feature_columns", name)}
        for index in self.columns(FEATURE, ONE_HOT):
            name = table.names[index]
            if index in named or _PLACE_IN_VECTOR.fullmatch(name):
                continue
            if are_equivalent(table.columns[index], table.columns[labels[0]]):
                raise self._fault(
                    f"the column {name!r} has one value for each label, so it may be the label under another name; "
                    f"leave it out with --set drop_columns={name!r}, or use it with --set feature_columns={name!r}"
                )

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

    def _found(self, setting: str, name: str) -> list[int]:
        found = self._named(name) or {"first": [0], "last": [len(self.table.names) - 1]}.get(name)
        if not found:
            everything = self.listed(range(len(self.table.names)))
            raise self._fault(f"has no column {name!r} among {everything}; choose with --set {setting}=NAME")
        return found

    def _give_named(self, setting: str, names: Sequence[str], role: str) -> None:
        for name in names:
            found = self._found(setting, name)
            if any(index in self.given for index in found):
                raise self._fault(f"{setting} names the column {name!r}, which is already named for another use")
            self.give(found, role)

    def _give_one(self, role: str, columns: list[int], fault: str) -> None:
        if len(columns) > 1:
            raise self._fault(f"the columns {self.listed(columns)} {fault}; leave one out with --set drop_columns=NAME")
        self.give(columns, role)

    def _spare(self) -> list[int]:
        return [index for index in self.free() if not has_id_name(self.table, index)]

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
            found += [index for index in words if has_few_values(table.columns[index])]
        if len(found) > 1:
            listed = " and ".join(repr(table.names[index]) for index in found)
            raise self._fault(f"the columns {listed} could each be the label; choose one with --set label_column=NAME")
        vectors = [index for index in spare if table.names[index].partition("[")[0] in (*LABEL_NAMES, *tags)]
        if found or vectors or (self._has_input() and len(spare) == 1):
            return found or vectors or spare
        flags = [index for index in spare if is_flag(table.columns[index])]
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
