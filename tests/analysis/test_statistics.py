import math

import numpy as np
import pytest
from scipy import integrate, stats

from replaybench.analysis.statistics import (
    Estimate,
    ItemNoise,
    estimate,
    holm,
    item_noise,
    low_outliers,
    paired_difference,
)
from replaybench.analysis.verdicts import seeds_needed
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
    assert seeds_needed(found, 0, 0.01, 0.01) == 8


def test_holm_matches_a_case_worked_by_hand():
    assert holm([0.04, 0.005, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.025, 0.12, 1, 1])
    assert holm([0.011, 0.01]) == pytest.approx([0.02, 0.02])


@pytest.mark.parametrize(("n", "t"), [(5, 9.0), (12, 4.0)])
def test_the_sequential_p_value_is_one_over_the_mixture_likelihood_ratio(n, t):
    def mixed(effect):
        return stats.nct.pdf(t, n - 1, effect * math.sqrt(n)) * stats.norm.pdf(effect, scale=2)

    ratio = integrate.quad(mixed, 0, 14)[0] / stats.t.pdf(t, n - 1)
    assert Estimate(t / math.sqrt(n), 1, n, sequential=True).p == pytest.approx(1 / ratio, rel=1e-3)


@pytest.mark.parametrize("effect", [0.4, 1.5])
def test_the_seeds_needed_decide_four_times_out_of_five(effect):
    n = seeds_needed(Estimate(-effect, 1, 5), 0, 0.01, 0.01)
    critical = Estimate(0, math.sqrt(n), n, sequential=True).margin_at(0.01)
    assert stats.nct.sf(critical, n - 1, effect * math.sqrt(n)) == pytest.approx(0.8, abs=0.07)


def test_equivalence_is_shown_where_the_interval_just_fits():
    found = Estimate(0.2, 1, 12, ItemNoise(0.1, 50))
    assert found.p_beyond(found.high) == pytest.approx(0.05)
    assert found.p_beyond(0.2) == 1


def test_item_noise_is_what_the_seeds_share():
    rng, sizes = np.random.default_rng(0), np.array([4000])
    by_seed, shared = rng.normal(0, 0.4, (10, 4000)), rng.normal(0, 0.3, 4000)
    assert item_noise((by_seed + shared) / 4000, sizes).error == pytest.approx(0.3 / math.sqrt(4000), rel=0.05)
    assert item_noise(by_seed / 4000, sizes).error < 0.07 / math.sqrt(4000)
    assert item_noise(by_seed, np.array([1000] * 4)).df == pytest.approx(3996)


def test_two_collapses_do_not_hide_each_other_and_normal_seeds_are_seldom_marked():
    rng = np.random.default_rng(0)
    assert low_outliers([72.0, *rng.normal(88, 1, 10), 71.0]) == [11, 0]
    assert low_outliers([10, 88, 88.1, 88.2]) == low_outliers([0.8] * 9) == []
    assert sum(bool(low_outliers(rng.normal(size=10))) for _ in range(500)) <= 15


@pytest.mark.parametrize(("a", "b"), [([], []), ([1, 2], [1]), ([1, math.nan], [1, 2])])
def test_values_that_cannot_be_paired_are_refused(a, b):
    with pytest.raises(ReplayBenchError):
        paired_difference(a, b)
