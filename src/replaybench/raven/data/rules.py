"""The four rules, and random 3x3 matrices of one attribute that follow them.

A matrix is a list of nine cells in row-major order. A cell is a level, or a layout: the filled slots, in object order.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple, TypeVar

NAMES = ("Constant", "Progression", "Arithmetic", "Distribute_Three")
CONSTANT, PROGRESSION, ARITHMETIC, DISTRIBUTE_THREE = NAMES
_PARAMETERS = {CONSTANT: (0,), PROGRESSION: (-2, -1, 1, 2), ARITHMETIC: (-1, 1), DISTRIBUTE_THREE: (0,)}

Layout = tuple[int, ...]
Cell = TypeVar("Cell")


class Rule(NamedTuple):
    name: str
    attribute: str
    parameter: int = 0  # The step of a progression, or the sign of arithmetic.

    @property
    def recreates_objects(self) -> bool:
        """Whether a Number or Position rule makes new objects in each panel instead of moving the old ones."""
        return self.attribute == "Number" or self.name == ARITHMETIC


def draw_level_rule(random: Random, attribute: str, levels: range) -> Rule:
    while True:
        name = random.choice(NAMES)
        rule = Rule(name, attribute, random.choice(_PARAMETERS[name]))
        if _fits(rule, levels):
            return rule


def draw_layout_rule(random: Random, slots: int) -> Rule:
    if slots == 1:
        return Rule(CONSTANT, "Position")
    while True:
        name, attribute = random.choice(NAMES), random.choice(("Number", "Position"))
        rule = Rule(name, attribute, random.choice(_PARAMETERS[name]))
        if attribute == "Number":
            # Constant Position already fixes the number.
            if name != CONSTANT and _fits(rule, range(slots)):
                return rule
        elif name != PROGRESSION or slots > 2 * abs(rule.parameter):
            return rule


def draw_levels(random: Random, rule: Rule, levels: range) -> list[int]:
    """A matrix whose first eight cells leave no doubt about the ninth."""
    if rule.name == DISTRIBUTE_THREE:
        return _distribute(random, random.sample(levels, 3))
    while True:
        cells = [level for _ in range(3) for level in random.choice(random.choice(_rows_by_start(rule, levels)))]
        if _predictions(cells, rule.attribute, _third_level) == {cells[8]}:
            return cells


def draw_layouts(random: Random, rule: Rule, slots: int) -> list[Layout]:
    """A matrix of layouts whose first eight cells leave no doubt about what the ninth must satisfy."""
    if slots == 1:
        return [(0,)] * 9
    while True:
        if rule.attribute == "Number":
            cells = [_layout(random, slots, level + 1) for level in draw_levels(random, rule, range(slots))]
        elif rule.name == DISTRIBUTE_THREE:
            cells = _distribute(random, _three_layouts(random, slots))
        else:
            cells = [layout for _ in range(3) for layout in _position_row(random, rule, slots)]
        sets = [frozenset(layout) for layout in cells]
        other_sets = _predictions(sets, "Position", lambda rule, a, b: _third_set(rule, a, b, slots)) - {sets[8]}
        counts_follow_rule = _predictions([len(layout) - 1 for layout in cells], "Number", _third_level)
        if not other_sets and (rule.attribute == "Number" or not counts_follow_rule):
            return cells


def _third_level(rule: Rule, first: int, second: int) -> int | None:
    if rule.name != ARITHMETIC:
        return second + rule.parameter if second == first + rule.parameter else None
    # Numbers and sizes count from one, colours from zero.
    return first + rule.parameter * (second + (rule.attribute != "Color"))


def _third_set(rule: Rule, first: frozenset[int], second: frozenset[int], slots: int) -> frozenset[int] | None:
    if rule.name == ARITHMETIC:
        return first | second if rule.parameter > 0 else first - second
    if second != {(slot + rule.parameter) % slots for slot in first}:
        return None
    return frozenset((slot + rule.parameter) % slots for slot in second)


def _predictions(cells: Sequence[Cell], attribute: str, third: Callable[[Rule, Cell, Cell], Cell | None]) -> set[Cell]:
    """The ninth cell according to each row rule that explains the first eight."""
    guesses = (
        third(rule, cells[6], cells[7])
        for rule in _row_rules(attribute)
        if third(rule, cells[0], cells[1]) == cells[2] and third(rule, cells[3], cells[4]) == cells[5]
    )
    return {guess for guess in guesses if guess is not None}


@cache
def _row_rules(attribute: str) -> list[Rule]:
    """The rules under which a row's first two cells give its third."""
    names = {"Type": (CONSTANT, PROGRESSION), "Number": (PROGRESSION, ARITHMETIC)}.get(attribute, NAMES[:3])
    return [Rule(name, attribute, parameter) for name in names for parameter in _PARAMETERS[name]]


@cache
def _rows_by_start(rule: Rule, levels: range) -> list[list[tuple[int, int, int]]]:
    """All rows that stay in range, grouped so that the first column can be drawn uniformly."""
    groups: dict[int, list[tuple[int, int, int]]] = {}
    for first, second in product(levels, levels):
        third = _third_level(rule, first, second)
        if third is not None and third in levels:
            groups.setdefault(first, []).append((first, second, third))
    return list(groups.values())


def _fits(rule: Rule, levels: range) -> bool:
    if rule.name == CONSTANT:
        return True
    if len(levels) < 3:
        return False
    return rule.name == DISTRIBUTE_THREE or (rule in _row_rules(rule.attribute) and bool(_rows_by_start(rule, levels)))


def _distribute(random: Random, values: list[Cell]) -> list[Cell]:
    a, b, c = values
    return [a, b, c, b, c, a, c, a, b] if random.random() < 0.5 else [a, b, c, c, a, b, b, c, a]


def _layout(random: Random, slots: int, count: int) -> Layout:
    return tuple(random.sample(range(slots), count))


def _three_layouts(random: Random, slots: int) -> list[Layout]:
    count = random.randint(1, slots - 1)
    while True:
        layouts = [_layout(random, slots, count) for _ in range(3)]
        if len(set(map(frozenset, layouts))) == 3:
            return layouts


def _position_row(random: Random, rule: Rule, slots: int) -> list[Layout]:
    if rule.name != ARITHMETIC:
        start = _layout(random, slots, random.randint(1, slots - 2 * abs(rule.parameter)))
        return [tuple((slot + column * rule.parameter) % slots for slot in start) for column in range(3)]
    union = rule.parameter > 0
    fewest = 1 if union else (slots + 1) // 2
    while True:
        first, second = (_layout(random, slots, random.randint(fewest, slots - 1)) for _ in range(2))
        third = sorted({*first, *second} if union else {*first} - {*second})
        if len(third) > (len(first) if union else 0):
            return [first, second, tuple(random.sample(third, len(third)))]
