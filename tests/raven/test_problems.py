from collections import Counter, defaultdict
from functools import cache
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from raven.solver import rules_that_hold, solutions

from replaybench.raven.data import CONFIGURATIONS
from replaybench.raven.data.assembly import shrink
from replaybench.raven.data.drawing import draw_problem
from replaybench.raven.data.npz import read_problem
from replaybench.raven.data.problems import Problem, Shape, make_problem

COUNT = 200
each_configuration = pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=lambda c: c.name)


@cache
def problems(configuration):
    return [make_problem(configuration, k, seed=0) for k in range(COUNT)]


def slot_counts(configuration):
    return [component.slots for component in configuration.components]


def annotated(path, configuration):
    """A published problem, from its XML file."""

    def shape(entity, component):
        centre = [float(number) for number in entity.get("bbox").strip("[]").split(",")[:2]]
        slot = int(np.abs(np.subtract(component.centres, centre)).sum(1).argmin())
        return Shape(slot, int(entity.get("Type")) - 1, *(int(entity.get(key)) for key in ("Size", "Color", "Angle")))

    panels = tuple(
        tuple(
            tuple(sorted(shape(entity, component) for entity in node.iter("Entity")))
            for node, component in zip(panel.iter("Component"), configuration.components, strict=True)
        )
        for panel in ElementTree.parse(path.with_suffix(".xml")).iter("Panel")
    )
    return Problem(configuration, panels, read_problem(path)[1], ())


def published(root):
    return [(path, annotated(path, c)) for c in CONFIGURATIONS for path in sorted((root / c.folder).glob("*.npz"))]


def attributes(panel):
    """Number, positions, types, sizes and colours of each component."""
    return [
        value
        for shapes in panel
        for value in (len(shapes), *(tuple(sorted(shape[field] for shape in shapes)) for field in range(4)))
    ]


def credit(scores, target):
    """The chance that picking a best-scoring candidate is right."""
    best = np.isclose(scores, max(scores))
    return best[target] / best.sum()


def votes(problem):
    candidates = [attributes(panel) for panel in problem.panels[8:]]
    tallies = [Counter(column) for column in zip(*candidates, strict=True)]
    return np.array(
        [sum(ended[value] for ended, value in zip(tallies, candidate, strict=True)) for candidate in candidates]
    )


def assert_chance(credits):
    assert abs(np.mean(credits) - 1 / 8) <= 4 * np.std(credits) / len(credits) ** 0.5 + 1e-9


@each_configuration
def test_the_marked_candidate_and_no_other_satisfies_the_rules(configuration):
    for problem in problems(configuration):
        assert solutions(problem.panels, slot_counts(configuration)) == [problem.target]


@each_configuration
def test_the_recorded_rules_hold_and_cover_the_grammar(configuration):
    seen = set()
    for problem in problems(configuration):
        solved = [*problem.panels[:8], problem.panels[8 + problem.target]]
        for index, slots in enumerate(slot_counts(configuration)):
            groups = rules_that_hold([panel[index] for panel in solved], slots)
            for rule, found in zip(problem.rules[4 * index :], groups, strict=False):
                is_noise = rule.name == "Constant" and problem.rules[4 * index].recreates_objects and not found
                assert rule[:2] in found or is_noise
                seen.add("noise" if is_noise else rule[:2])
    names = ["Constant", "Progression", "Arithmetic", "Distribute_Three"]
    expected = {*product(names, ["Type", "Size", "Color"]), ("Constant", "Position")} - {("Arithmetic", "Type")}
    if max(slot_counts(configuration)) > 1:
        expected |= {*product(names[1:], ["Number", "Position"]), "noise"}
    assert seen == expected


def test_votes_and_extremes_among_the_candidates_score_at_chance():
    everything = [problem for configuration in CONFIGURATIONS for problem in problems(configuration)]
    heuristics = [votes, lambda problem: np.arange(8)]
    heuristics += [lambda problem: np.array([sum(map(len, panel)) for panel in problem.panels[8:]])]
    heuristics += [
        lambda problem, field=field: np.array([sum(s[field] for c in panel for s in c) for panel in problem.panels[8:]])
        for field in range(5)
    ]
    for heuristic in heuristics:
        scored = [(heuristic(problem), problem.target) for problem in everything]
        assert_chance([credit(scores, target) for scores, target in scored])
        assert_chance([credit(-scores, target) for scores, target in scored])


def test_learning_which_values_tend_to_be_right_scores_at_chance():
    credits = []
    for configuration in CONFIGURATIONS:
        tallies = defaultdict(lambda: [1, 8])
        for problem in problems(configuration):
            candidates = [list(enumerate(attributes(panel))) for panel in problem.panels[8:]]
            scores = [sum(tallies[key][0] / tallies[key][1] for key in keys) for keys in candidates]
            credits.append(credit(scores, problem.target))
            for index, keys in enumerate(candidates):
                for key in keys:
                    tallies[key][0] += index == problem.target
                    tallies[key][1] += 1
    assert_chance(credits)


@each_configuration
def test_candidates_differ_in_pixels_even_when_small(configuration):
    for problem in problems(configuration)[:30]:
        assert len({panel.tobytes() for panel in shrink(draw_problem(problem)[8:], 32)}) == 8


def test_a_problem_depends_on_seed_and_number_alone():
    grid = CONFIGURATIONS[2]
    assert make_problem(grid, 7, seed=0) == problems(grid)[7]
    assert make_problem(grid, 7, seed=1) != problems(grid)[7]
    assert len({problem.panels for problem in problems(grid)}) == COUNT


def test_the_solver_and_the_vote_work_on_published_raven(real_data):
    real = [problem for _, problem in published(real_data / "raven-sample")]
    found = [solutions(problem.panels, slot_counts(problem.configuration)) for problem in real]
    assert all(problem.target in answers for problem, answers in zip(real, found, strict=True))
    assert np.mean([len(answers) == 1 for answers in found]) > 0.9
    assert np.mean([credit(votes(problem), problem.target) for problem in real]) > 0.9


def test_drawing_published_annotations_gives_nearly_the_published_pixels(real_data):
    for path, problem in published(real_data / "iraven-sample"):
        ours, theirs = (255.0 - shrink(image, 32) for image in (draw_problem(problem), read_problem(path)[0]))
        assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.9, path
