"""Which of a table's remaining columns make the sample: its text, or its features."""

import re

import numpy as np

from replaybench.data.entities import Identifiers, may_be_persons, name_in_words, names_entity
from replaybench.data.formats.numbers import holds_numbers
from replaybench.data.formats.plain_columns import refuse_lists_of_numbers
from replaybench.data.formats.table import Table
from replaybench.data.user.column_kinds import (
    MOST_CATEGORIES,
    are_equivalent,
    count_kinds,
    has_text_name,
    holds_phrases,
    is_category,
    is_prose,
    sampled_cells,
    value_codes,
)
from replaybench.data.user.columns import (
    CLEAR_LABEL_NAMES,
    DROPPED,
    EMPTY,
    FEATURE,
    IDENTIFIER,
    ONE_HOT,
    OTHER_LABEL,
    UNUSED,
    WORDS,
    Roles,
)
from replaybench.data.user.identifiers import (
    counts_rows,
    has_id_name,
    has_row_number_name,
    may_identify,
    may_identify_or_measure,
)

_PLACE_IN_VECTOR = re.compile(r".*\[\d+\]")
_FIRST_OR_LAST_NAME = re.compile(r"(.*_)?(first|last|given|family|sur|fore)_?name")
_MOST_FEATURES_BESIDE_A_TEXT = 5
_FEWEST_ROWS_FOR_A_TWIN = 30  # In fewer, a feature may match the label by chance.


def settle_inputs(roles: Roles, table: Table) -> None:
    """Give every remaining column its role. `table` holds the rows of all the files."""
    for index in roles.columns(FEATURE):
        roles.given[index] = _named_feature_role(roles, table, index)
    for index in roles.free():
        roles.given[index] = _role_by_cells(roles, table, index)
    if not roles.has_input() and (text := _find_text(roles, table)) is not None:
        roles.given[text] = "text"
    if roles.has_input():
        roles.give(roles.columns(FEATURE, ONE_HOT, WORDS), UNUSED)
        return
    for index in roles.columns(WORDS):
        refuse_lists_of_numbers(table, index)
    unnamed = sorted(set(roles.columns(FEATURE, ONE_HOT)) - roles.named_features())
    guessed = [index for index in unnamed if not _PLACE_IN_VECTOR.fullmatch(table.names[index])]
    _refuse_twins_of_label(roles, table, guessed)
    _refuse_possible_identifiers(roles, table, guessed)


def find_identifiers(roles: Roles, table: Table) -> Identifiers:
    """The column that `group_column` names, or else all that may tell which rows belong together."""
    found = [] if roles.group is None else [roles.group]
    if roles.options.group_column is None:
        named = [index for index in (*roles.columns(DROPPED), *roles.named_features()) if _identifies(table, index)]
        found = [i for i in (*roles.columns(IDENTIFIER), *named) if not has_row_number_name(table, i)]
    return {table.names[index]: value_codes(table.columns[index]) for index in found}


def _named_feature_role(roles: Roles, table: Table, index: int) -> str:
    if holds_numbers(table.columns[index]):
        return FEATURE
    refuse_lists_of_numbers(table, index)
    if (kinds := count_kinds(table.columns[index])) > MOST_CATEGORIES:
        raise roles.fault(
            f"feature_columns names {table.names[index]!r}, which has {kinds:,} different texts; a category may "
            f"have {MOST_CATEGORIES:,}, and --set text_column=NAME makes a text the sample"
        )
    return ONE_HOT


def _identifies(table: Table, index: int) -> bool:
    name, column = table.names[index], table.columns[index]
    if _PLACE_IN_VECTOR.fullmatch(name):
        return False
    # Row numbers may start again in each file.
    in_first_file = column if table.files[-1] == 0 else column[table.files == 0]
    return has_id_name(table, index) or counts_rows(in_first_file) or may_identify(name, column)


def _role_by_cells(roles: Roles, table: Table, index: int) -> str:
    column = table.columns[index]
    if _is_other_label(roles, table, index):
        return OTHER_LABEL
    if _identifies(table, index):
        return IDENTIFIER
    if holds_numbers(column):
        return FEATURE
    if not np.ptp(value_codes(column)):
        return EMPTY
    if _FIRST_OR_LAST_NAME.fullmatch(name_in_words(table.names[index])):
        return WORDS
    is_used = roles.options.categories != "drop" and is_category(column)
    return ONE_HOT if is_used and not is_prose(table.names[index], column) else WORDS


def _is_other_label(roles: Roles, table: Table, index: int) -> bool:
    """Whether a column is named like a label, or repeats the label as `label_text` or `species_code` would."""
    name, labels = name_in_words(table.names[index]), roles.columns("label")
    if name in (*CLEAR_LABEL_NAMES, "coarse_label"):
        return True
    stems = (*CLEAR_LABEL_NAMES, name_in_words(table.names[labels[0]]))
    is_related = len(labels) == 1 and any(f"_{stem}_" in f"_{name}_" for stem in stems)
    return is_related and are_equivalent(table.columns[index], table.columns[labels[0]])


def _find_text(roles: Roles, table: Table) -> int | None:
    """The column that plainly is the sample, or None where the features are."""
    features, words = roles.columns(FEATURE, ONE_HOT), roles.columns(WORDS)
    for index in words:
        # Uneven lists of whole numbers may be a text's tokens. With decimals, they are a broken embedding.
        if any("." in cell for cell in sampled_cells(table.columns[index])):
            refuse_lists_of_numbers(table, index)
    asks_for_features = roles.options.feature_columns or roles.options.categories
    if features and (asks_for_features or any(_PLACE_IN_VECTOR.fullmatch(table.names[index]) for index in features)):
        return None  # A vector beside a text is its embedding.
    if not words and features == roles.columns(ONE_HOT) and len(features) == 1:
        return features[0] if holds_phrases(table.columns[features[0]]) else None
    for index in roles.called_among(roles.columns(EMPTY), "text"):
        raise roles.fault(
            f"the column {table.names[index]!r} is empty or constant; to learn from the others, "
            f"use --set drop_columns={table.names[index]!r}"
        )
    prose = [index for index in words if is_prose(table.names[index], table.columns[index])]
    if not prose and (roles.columns(FEATURE) or (features and not words)):
        return None
    texts = prose or words
    if not texts:
        raise roles.fault(
            "has no column of image paths, texts or numbers besides identifiers; "
            "--set feature_columns=NAME uses one of those"
        )
    texts = roles.called_among(texts, "text") or texts
    for index in texts:
        refuse_lists_of_numbers(table, index)
    most_features = _MOST_FEATURES_BESIDE_A_TEXT if has_text_name(table.names[texts[0]]) else 0
    if len(texts) == 1 and len(features) <= most_features:
        return texts[0]
    named = ",".join(table.names[index] for index in texts[:4])
    other_way = f", or use {roles.listed(features)} with --set drop_columns={named!r}" if features else ""
    raise roles.fault(
        f"has text in {roles.listed(texts)}; choose a text with --set text_column=NAME, "
        f"or several with commas{other_way}"
    )


def _refuse_twins_of_label(roles: Roles, table: Table, features: list[int]) -> None:
    """Refuses a feature that matches the label exactly. Exports often hold the label both as a number and as a name."""
    labels = roles.columns("label")
    if len(labels) > 1 or len(table.lines) < _FEWEST_ROWS_FOR_A_TWIN:
        return
    for index in features:
        name = table.names[index]
        if are_equivalent(table.columns[index], table.columns[labels[0]]):
            raise roles.fault(
                f"the column {name!r} has one value for each label, so it may be the label under another name; "
                f"leave it out with --set drop_columns={name!r}, or use it with --set feature_columns={name!r}"
            )


def _refuse_possible_identifiers(roles: Roles, table: Table, features: list[int]) -> None:
    has_entity = roles.options.group_column or any(names_entity(table.names[i]) for i in roles.columns(IDENTIFIER))
    for index in features:
        name, column = table.names[index], table.columns[index]
        if roles.given[index] == FEATURE and may_identify_or_measure(name, column):
            raise roles.fault(
                f"the numbers in {name!r} may identify rows or be measurements; leave them out with "
                f"--set drop_columns={name!r}, or use them with --set feature_columns={name!r}"
            )
        if roles.given[index] == ONE_HOT and not has_entity and may_be_persons(name, count_kinds(column)):
            raise roles.fault(
                f"the column {name!r} may hold people or a category; keep each person on one side of the test split "
                f"with --set group_column={name!r}, or use it as a category with --set feature_columns={name!r}"
            )
