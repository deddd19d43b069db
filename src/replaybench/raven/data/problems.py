"""Whole problems, as symbols.

Each attribute of each component gets a matrix of its own. For a few attributes, rival matrices are drawn in exactly
the same way, and the candidates are all combinations of the last cells. Right and wrong values thus have the same
distribution, and nothing but the context tells them apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random
from typing import NamedTuple

from replaybench.raven.data.configurations import ANGLES, Component, Configuration
from replaybench.raven.data.rules import CONSTANT, Rule, draw_layout_rule, draw_layouts, draw_level_rule, draw_levels

_LAYOUT = "Layout"  # Number and Position, which share one rule.


class Shape(NamedTuple):
    """One object: its slot, and a level for each attribute."""

    slot: int
    type: int
    size: int
    color: int
    angle: int


Panel = tuple[tuple[Shape, ...], ...]  # The objects of each component.


@dataclass(frozen=True)
class Problem:
    configuration: Configuration
    panels: tuple[Panel, ...]
    target: int
    rules: tuple[Rule, ...]  # Four for each component: Number or Position, Type, Size, Color.


class _Matrix(NamedTuple):
    """A cell has one entry for each object. Levels are drawn for a full component; a layout uses the first few."""

    rule: Rule
    cells: list[tuple[int, ...]]


@dataclass(frozen=True)
class _Plan:
    """What a component's true and rival matrices have in common."""

    component: Component
    layout_rule: Rule
    uniform: bool
    per_object: tuple[str, ...]  # Constant attributes for which each object has a level of its own.

    @property
    def changeable(self) -> list[str]:
        noise = self.per_object if self.layout_rule.recreates_objects else ()
        looks = [name for name, levels in self.component.levels.items() if len(levels) > 1 and name not in noise]
        return [_LAYOUT, *looks] if self.component.slots > 1 else looks


def make_problem(configuration: Configuration, k: int, seed: int) -> Problem:
    random = Random(f"{seed}/{configuration.folder}/{k}")
    plans, value_counts = _draw_plans(random, configuration)
    options = [_draw_options(random, plan, counts) for plan, counts in zip(plans, value_counts, strict=True)]
    contexts, endings = [], []
    for plan, (layouts, *looks) in zip(plans, options, strict=True):
        angles = _draw_angles(random, plan)
        truth = [matrices[0] for matrices in (layouts, *looks)]
        contexts.append([_objects(truth, angles, cell) for cell in range(8)])
        endings.append([_objects(list(choice), angles, 8) for choice in product(layouts, *looks)])
    candidates = list(product(*endings))
    answer = candidates[0]
    random.shuffle(candidates)
    rules = tuple(matrices[0].rule for component in options for matrices in component)
    return Problem(configuration, (*zip(*contexts, strict=True), *candidates), candidates.index(answer), rules)


def _draw_plans(random: Random, configuration: Configuration) -> tuple[list[_Plan], list[dict[str, int]]]:
    """Each component's plan, and how many values its varied attributes take among the candidates."""
    while True:
        plans = [_draw_plan(random, component) for component in configuration.components]
        changeable = [(index, name) for index, plan in enumerate(plans) for name in plan.changeable]
        # If only Number could vary, the wrong candidates would have to repeat counts, and the unique count would give
        # the answer away.
        if len(changeable) > 1:
            break
    if len(changeable) == 2:
        counts = dict(zip(changeable, (2, 4), strict=True))
    else:
        counts = dict.fromkeys(random.sample(changeable, 3), 2)
    return plans, [{name: n for (owner, name), n in counts.items() if owner == index} for index in range(len(plans))]


def _draw_plan(random: Random, component: Component) -> _Plan:
    uniform = component.slots == 1 or random.random() < 0.25
    constant = [
        name for name, levels in component.levels.items() if draw_level_rule(random, name, levels).name == CONSTANT
    ]
    return _Plan(component, draw_layout_rule(random, component.slots), uniform, () if uniform else tuple(constant))


def _draw_options(random: Random, plan: _Plan, value_counts: dict[str, int]) -> list[list[_Matrix]]:
    """For the layout, Type, Size and Color: the true matrix, then its rivals."""
    # Half of the wrong positions keep the number of objects, so that counting is not enough.
    layouts_differ = partial(_layouts_differ, same_count=random.random() < 0.5)
    layouts = _draw_until(layouts_differ, partial(_draw_layout, random, plan), value_counts.get(_LAYOUT, 1))
    levels_differ = partial(_levels_differ, object_counts={len(layout.cells[8]) for layout in layouts})
    options = [layouts]
    for name in plan.component.levels:
        draw = partial(_draw_look, random, plan, name, layouts[0])
        options.append(_draw_until(levels_differ, draw, value_counts.get(name, 1)))
    return options


def _draw_until(accept: Callable[[list[_Matrix]], bool], draw: Callable[[], _Matrix], count: int) -> list[_Matrix]:
    # Redrawing only the rivals would make rare values more often wrong than right.
    while True:
        matrices = [draw() for _ in range(count)]
        if count == 1 or accept(matrices):
            return matrices


def _layouts_differ(matrices: list[_Matrix], same_count: bool) -> bool:
    first, second = (set(matrix.cells[8]) for matrix in matrices)
    if matrices[0].rule.attribute == "Number":
        return len(first) != len(second)
    return first != second and (len(first) == len(second)) == same_count


def _levels_differ(matrices: list[_Matrix], object_counts: set[int]) -> bool:
    return all(len({tuple(sorted(matrix.cells[8][:n])) for matrix in matrices}) == len(matrices) for n in object_counts)


def _draw_layout(random: Random, plan: _Plan) -> _Matrix:
    kind = plan.layout_rule.attribute, plan.layout_rule.recreates_objects
    while True:
        rule = draw_layout_rule(random, plan.component.slots)
        if (rule.attribute, rule.recreates_objects) == kind:
            return _Matrix(rule, draw_layouts(random, rule, plan.component.slots))


def _draw_look(random: Random, plan: _Plan, attribute: str, layout: _Matrix) -> _Matrix:
    levels, slots = plan.component.levels[attribute], plan.component.slots
    if attribute in plan.per_object:
        rule = Rule(CONSTANT, attribute)
        if plan.layout_rule.recreates_objects:
            return _Matrix(rule, _draw_noise(random, levels, slots, layout))
        return _Matrix(rule, list(zip(*(draw_levels(random, rule, levels) for _ in range(slots)), strict=True)))
    while True:
        rule = draw_level_rule(random, attribute, levels)
        if plan.uniform or rule.name != CONSTANT:
            return _Matrix(rule, [(level,) * slots for level in draw_levels(random, rule, levels)])


def _draw_noise(random: Random, levels: range, slots: int, layout: _Matrix) -> list[tuple[int, ...]]:
    while True:
        cells = [tuple(random.choices(levels, k=slots)) for _ in range(9)]
        # At least one context panel must have differing objects, or the noise could be mistaken for a rule.
        if any(len(set(cells[cell][: len(layout.cells[cell])])) > 1 for cell in range(8)):
            return cells


def _draw_angles(random: Random, plan: _Plan) -> list[tuple[int, ...]]:
    slots, levels = plan.component.slots, range(len(ANGLES))

    def draw() -> tuple[int, ...]:
        return (random.choice(levels),) * slots if plan.uniform else tuple(random.choices(levels, k=slots))

    if plan.layout_rule.recreates_objects and not plan.uniform:
        return [draw() for _ in range(9)]
    return [angles for angles in (draw(), draw(), draw()) for _ in range(3)]


def _objects(matrices: list[_Matrix], angles: list[tuple[int, ...]], cell: int) -> tuple[Shape, ...]:
    return tuple(sorted(map(Shape, *(matrix.cells[cell] for matrix in matrices), angles[cell])))
