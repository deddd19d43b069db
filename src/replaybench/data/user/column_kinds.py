"""What a column's cells and name show it to be: a category, a text, a flag, or a list of numbers."""

import re

import numpy as np
import pyarrow.compute as pc

from replaybench.data.entities import name_in_words
from replaybench.data.formats.numbers import as_numbers
from replaybench.data.formats.table import Column, Texts, is_missing

MOST_CATEGORIES = 1000
_SAMPLED_CELLS = 1000
_TEXT_NAME = re.compile(
    r"(.*_)?text|texts|sentence|message|review|tweet|post|comment|question|query|utterance|prompt|content|body"
    r"|document|article|abstract|headline|email|sms"
)
_DATE_OR_TIME = re.compile(r"(\d{4}-\d\d(-\d\d)?|\d{1,4}([./-])(\d\d?|[A-Za-z]{3})\3\d{1,4})([T ].*)?|\d\d?:\d\d.*")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{2}")  # Thai, Japanese and Chinese.


def sampled_cells(column: Column) -> list[str]:
    """Some of the cells that are not missing, from all over the column."""
    rows = np.flatnonzero(~is_missing(column))
    return list(map(str, column[rows[:: max(1, len(rows) // _SAMPLED_CELLS)]]))


def value_codes(column: Column) -> np.ndarray:
    """One number for equal cells, and -1 for missing ones."""
    if isinstance(column, Texts):
        codes = column.each(pc.index_in(column.values, column.values.unique()))
    else:
        codes = np.unique(column, return_inverse=True)[1]
    return np.where(is_missing(column), -1, codes)


def count_kinds(column: Column) -> int:
    present = column[~is_missing(column)]
    return len(present.values.unique() if isinstance(present, Texts) else np.unique(present))


def has_few_values(column: Column, most: int = 100) -> bool:
    """Whether the column has at most `most` distinct values, and some of them recur."""
    present = column[~is_missing(column)]
    # Counting the first rows rules out most columns, and saves counting a million names.
    return all(count_kinds(cells) <= min(most, len(present) - 1) for cells in (present[:10_000], present))


def is_category(column: Column) -> bool:
    """Whether a column of words is a category. Names and codes recur too seldom, and dates never count."""
    present = int(np.sum(~is_missing(column)))
    most = min(MOST_CATEGORIES, max(present // 5, min(20, 2 * present // 3)))
    return has_few_values(column, most) and not all(map(_DATE_OR_TIME.fullmatch, sampled_cells(column)))


def holds_phrases(column: Column) -> bool:
    cells = sampled_cells(column)
    return len(_words(cells)) >= 3 * len(cells)


def _words(cells: list[str]) -> list[str]:
    return [word for cell in cells for word in _UNSPACED_SCRIPT.sub(" word ", cell).split()]


def has_text_name(name: str) -> bool:
    return bool(_TEXT_NAME.fullmatch(name_in_words(name)))


def is_prose(name: str, column: Column) -> bool:
    """Whether a column holds running text. Names and addresses do not, and are told apart by their capital letters."""
    if is_missing(column).mean() > 0.5:
        return False
    cells, category = sampled_cells(column), is_category(column)
    words = _words(cells)
    if has_text_name(name):  # The name is not enough: a `body` may be "sedan", and a `question` "Q7".
        return name_in_words(name) == "text" or len(words) >= (3 if category else 1.5) * len(cells)
    if "name" in name.lower() or (category and has_few_values(column)):
        return False
    capitals = sum(not word[0].isalpha() or word[0].isupper() for word in words)
    return len(words) >= 8 * len(cells) or (len(words) >= 4 * len(cells) and capitals <= len(words) / 2)


def is_flag(column: Column) -> bool:
    first = as_numbers(column[:8], "point")
    if not (np.isin(first, (0, 1)) | np.isnan(first)).all():
        return False
    values = as_numbers(column, "point")[~is_missing(column)]
    return len(values) > 0 and bool(np.isin(values, (0, 1)).all())


def are_equivalent(first: Column, second: Column) -> bool:
    """Whether two columns hold the same recurring values under different spellings."""
    some_rows = slice(None, None, max(1, len(first) // 100))  # A quick look at these rules out most columns.
    if _count_matched(first[some_rows], second[some_rows]) is None:
        return False
    return 1 < (_count_matched(first, second) or 0) <= len(first) / 2


def _count_matched(first: Column, second: Column) -> int | None:
    """The number of values, if each value of either column goes with one value of the other."""
    codes = np.stack([value_codes(first), value_codes(second)]).astype(np.int64)
    codes = codes[:, codes[1] >= 0]
    pairs = len(np.unique(codes[0] * (codes[1].max(initial=0) + 1) + codes[1]))
    return pairs if pairs == len(np.unique(codes[0])) == len(np.unique(codes[1])) else None
