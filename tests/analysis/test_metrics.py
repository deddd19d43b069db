import numpy as np
import pytest

from replaybench import metrics
from replaybench.errors import ReplayBenchError

# Task 1 is at its best after task 2, and task 3 before it is trained on.
MATRIX = [[0.8, 0.1, 0.7], [0.9, 0.6, 0.1], [0.5, 0.4, 0.6]]

# Hayes & Kanan's logged run (Min Replays, order 1) and their offline reference, in percent.
LOGGED = [
    [98.9087, 19.2956, 10.2183, 12.3016, 14.6329, 14.4841, 15.8730],
    [94.9901, 77.6290, 13.4425, 17.2123, 15.9226, 14.4345, 24.3056],
    [94.8413, 80.6052, 74.6528, 23.1151, 18.9484, 16.5179, 26.6865],
    [94.2956, 81.2004, 80.1587, 92.9563, 20.2877, 17.7579, 24.4544],
    [93.3532, 78.6706, 79.1667, 92.8075, 62.5992, 29.0179, 23.2143],
    [90.8730, 79.2659, 81.8452, 93.0556, 67.7579, 62.5496, 23.3631],
    [90.4762, 76.4881, 80.5556, 90.5258, 68.6508, 66.2202, 47.1726],
]
OFFLINE = [26.5235, 39.2786, 55.9311, 63.1378, 78.3588, 83.2129, 91.7]


def curve(*points):
    return [{"task": len(point) - 1, "accuracies": point} for point in points]


@pytest.mark.parametrize("form", [list, np.array])
def test_matrix_metrics_match_values_worked_by_hand(form):
    matrix = form(MATRIX)
    assert metrics.accuracy(matrix) == pytest.approx(0.5)
    assert metrics.forgetting(matrix) == pytest.approx((0.4 + 0.2 + 0.1) / 3)
    assert metrics.old_task_forgetting(matrix) == pytest.approx((0.4 + 0.2) / 2)
    assert metrics.average_accuracy(matrix) == pytest.approx(3.8 / 6)
    assert metrics.backward_transfer(matrix) == pytest.approx((0.1 - 0.3 - 0.2) / 3)
    assert metrics.forward_transfer(matrix) == pytest.approx(0.3)
    assert metrics.omega(matrix, form([0.8, 0.4, 1.0])) == pytest.approx((2 / 3 + 4 / 3 + 1 / 2) / 3)
    assert metrics.omega(matrix, form([0.8, 0.4, 1.0]), from_base=True) == pytest.approx((1 + 4 / 3 + 1 / 2) / 3)


def test_metrics_of_the_authors_logged_run():
    matrix = np.array(LOGGED) / 100
    assert metrics.accuracy(matrix) == pytest.approx(0.742985, abs=1e-6)
    assert metrics.omega(matrix, np.array(OFFLINE) / 100) == pytest.approx(0.88972, abs=5e-6)
    assert metrics.average_accuracy(matrix) == pytest.approx(0.81153, abs=5e-6)
    assert metrics.forward_transfer(matrix) == pytest.approx(0.18833, abs=5e-6)
    assert metrics.backward_transfer(matrix) == pytest.approx(0.00428, abs=5e-6)


def test_curve_metrics_count_a_dip_only_after_its_task_ended():
    points = curve([0.1], [0.9], [0.3, 0.2], [0.8, 0.5], [0.7, 0.6, 0.2], [0.6, 0.7, 0.8])
    assert metrics.anytime_accuracy(points) == pytest.approx((0.1 + 0.9 + 0.25 + 0.65 + 0.5 + 0.7) / 6)
    assert metrics.worst_case_accuracy(points) == pytest.approx(0.8 / 3 + 2 / 3 * (0.3 + 0.6) / 2)


def test_only_yang_et_als_forgetting_counts_a_best_from_before_the_task_was_learnt():
    matrix = [[0.8, 0.9, 0], [0.8, 0.6, 0], [0.8, 0.5, 0.7]]
    assert metrics.forgetting(matrix) == pytest.approx(0.4 / 3)
    assert metrics.old_task_forgetting(matrix) == pytest.approx(0.1 / 2)


def test_one_task_has_no_forgetting_and_no_transfer():
    assert metrics.forgetting([[0.7]]) == 0
    assert metrics.worst_case_accuracy(curve([0.2], [0.7])) == 0.7
    for metric in (metrics.backward_transfer, metrics.forward_transfer, metrics.old_task_forgetting):
        with pytest.raises(ReplayBenchError, match="two tasks"):
            metric([[0.7]])


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        (metrics.accuracy, [[]], "shape"),
        (metrics.accuracy, [[0.5, 0.5]], "shape"),
        (metrics.accuracy, [MATRIX[:2]], r"\(2, 3\)"),
        (metrics.forgetting, [[[0.9], [0.5, 0.8]]], "equal length"),
        (metrics.forgetting, [[["high"]]], "numbers"),
        (metrics.forgetting, [[[np.nan]]], "NaN"),
        (metrics.forgetting, [[[-1]]], "negative"),
        (metrics.omega, [MATRIX, [0.5]], "each of 3 tasks"),
        (metrics.omega, [MATRIX, [0.5, 0, 0.5]], "undefined"),
        (metrics.anytime_accuracy, [[]], "no points"),
        (metrics.anytime_accuracy, [MATRIX], "list of points"),
        (metrics.worst_case_accuracy, [curve([0.5, 0.5], [0.5])], "stream order"),
        (metrics.worst_case_accuracy, [[{"task": 1, "accuracies": [0.5]}]], "needs 2 accuracies"),
    ],
)
def test_bad_input_is_refused(metric, arguments, message):
    with pytest.raises(ReplayBenchError, match=message):
        metric(*arguments)
