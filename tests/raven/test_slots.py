import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from replaybench.raven.data import CONFIGURATIONS
from replaybench.raven.data.assembly import shrink
from replaybench.raven.data.configurations import GREYS
from replaybench.raven.data.drawing import draw_problem
from replaybench.raven.data.problems import Problem, Shape, make_problem
from replaybench.raven.networks.slots import SlotDescriptors, SlotReasoner, _RuleMixture

DESCRIPTORS = SlotDescriptors(40, 40)
# The view that holds each of a configuration's components.
VIEWS = [(0,), (7,), (8,), (3, 4), (5, 6), (1, 2), (1, 9)]


def drawn(problem):
    return 1 - torch.tensor(shrink(draw_problem(problem), 40)) / 255


@pytest.mark.parametrize("task", range(7))
def test_each_component_is_seen_where_the_generator_draws_it(task):
    problem = make_problem(CONFIGURATIONS[task], 0, seed=0)
    darkness = DESCRIPTORS(drawn(problem))[:, :80:8]
    for component, view in enumerate(VIEWS[task]):
        if view not in (1, 9):  # Outer objects are white, and Out-InGrid's inner ones are mostly outline.
            greys = [np.mean([GREYS[shape.color] for shape in panel[component]]) for panel in problem.panels]
            assert darkness[:, view].tolist() == pytest.approx(1 - np.array(greys) / 255, abs=0.15)


@pytest.mark.parametrize(("task", "slots", "count"), [(1, slice(80, 84), 97), (2, slice(84, 93), 98)])
def test_a_grids_filled_slots_are_found_and_counted(task, slots, count):
    problem = make_problem(CONFIGURATIONS[task], 1, seed=0)
    for found, (shapes,) in zip(DESCRIPTORS(drawn(problem)).round(), problem.panels, strict=True):
        assert found[slots].nonzero().flatten().tolist() == [shape.slot for shape in shapes]
        assert found[count] == len(shapes)


def test_a_polygons_symmetry_shows_at_any_angle_and_shade():
    shapes = [Shape(0, kind, 3, color, angle) for kind in range(5) for color, angle in ((0, 0), (4, 3), (9, 4))]
    symmetry = DESCRIPTORS(drawn(Problem(CONFIGURATIONS[0], tuple(((shape,),) for shape in shapes), 0, ())))[:, 4:8]
    assert symmetry[:12].argmax(1).tolist() == [shape.type for shape in shapes[:12]]
    assert symmetry[12:].max() < 0.03 < symmetry[:12].amax(1).min()


@torch.no_grad()
def test_the_mixtures_worked_value():
    rules = _RuleMixture()
    rules.trust[2].weight.zero_()
    rules.trust[2].bias.copy_(torch.tensor([-99, math.log(3), -99, -99, -99, -99]))  # Addition alone.
    context = [1.0, 2, 3, 4, 1, 5, 2, 4]
    fits = rules(torch.tensor([*context, *range(1, 9)])[None, :, None]).flatten()
    gaps = (np.arange(1, 9) - 6) / math.sqrt(3 * 1.1 * np.var(context)) / 0.4
    assert fits.tolist() == pytest.approx(np.log1p(3 / (1 + gaps**2)), abs=1e-4)


def test_it_learns_left_right():
    problems = [make_problem(CONFIGURATIONS[3], k, seed=5) for k in range(260)]
    x, y = torch.stack([drawn(problem) for problem in problems]), torch.tensor([each.target for each in problems])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, batches = SlotReasoner((16, 40, 40)), torch.randint(200, (50, 16))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for rows in batches:
        optimiser.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    assert (model.eval()(x[200:]).argmax(1) == y[200:]).float().mean() > 0.4
