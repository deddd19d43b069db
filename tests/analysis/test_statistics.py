import math

import numpy as np
import pytest
from scipy import stats

from replaybench.analysis.statistics import Difference, estimate, holm, paired_difference, seeds_needed
from replaybench.errors import ReplayBenchError


@pytest.mark.parametrize("n", [2, 3, 20, 200])
def test_intervals_and_p_values_match_scipy(n):
    rng = np.random.default_rng(n)
    b = rng.normal(0.8, 0.05, n)
    a = b + rng.normal(0.003, 0.01, n)
    expected, found = stats.ttest_rel(a, b), paired_difference(a, b)
    assert found.p == pytest.approx(expected.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert (estimate(a).low, estimate(a).high) == pytest.approx(stats.t.interval(0.95, n - 1, a.mean(), stats.sem(a)))


def test_one_seed_proves_nothing():
    found = paired_difference([0.9], [0.1])
    assert (found.mean, found.low, found.high, found.p) == (pytest.approx(0.8), -math.inf, math.inf, 1)
    assert estimate([0.9]).margin == math.inf


def test_runs_that_differ_only_by_rounding_are_identical():
    found = paired_difference([0.1 + 0.2] * 10, [0.3] * 10)
    assert found.identical
    assert (found.low, found.high, found.p) == (0, 0, 1)


@pytest.mark.parametrize("n", [2, 5, 6])
def test_a_constant_difference_gets_the_sign_test(n):
    b = np.linspace(0.5, 0.9, n)
    found = paired_difference(b + 0.001, b)
    assert found.p == pytest.approx(stats.binomtest(n, n).pvalue)
    assert (found.low > 0) == (n == 6)
    assert seeds_needed(found, 0.01) == 8


def test_holm_matches_a_case_worked_by_hand():
    assert holm([0.04, 0.005, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.025, 0.12, 1, 1])
    assert holm([0.011, 0.01]) == pytest.approx([0.02, 0.02])


@pytest.mark.parametrize("level", [0.05, 0.05 / 12])
@pytest.mark.parametrize("effect", [0.15, 0.5, 1.5])
def test_seeds_needed_is_within_one_of_the_exact_power_calculation(effect, level):
    seeds = np.arange(3, 1000)
    power = stats.nct.sf(stats.t.isf(level / 2, seeds - 1), seeds - 1, effect * np.sqrt(seeds))
    found = seeds_needed(Difference(mean=-0.01 * effect, margin=1, n=2, p=0.5, sd=0.01), level)
    assert abs(found - seeds[power >= 0.8][0]) <= 1


@pytest.mark.parametrize(("a", "b"), [([], []), ([1, 2], [1]), ([1, math.nan], [1, 2])])
def test_values_that_cannot_be_paired_are_refused(a, b):
    with pytest.raises(ReplayBenchError):
        paired_difference(a, b)
