"""A table is standardised by the tasks that have begun, and by nothing that comes later."""

import numpy as np
import pytest
import torch

import replaybench

Y, TASK = np.arange(400) % 4, np.arange(400) // 200
X = np.random.default_rng(0).normal(size=(400, 4)) + 2 * np.eye(4)[Y]
LATER = np.where(TASK == 1, 100, 1)


@pytest.mark.parametrize("settings", [{}, {"method": "slda"}, {"method": "slda", "random_features": 20}], ids=str)
def test_the_first_task_does_not_depend_on_the_second(settings):
    now, other = (replaybench.run(data=(x, Y, TASK), **settings) for x in (X, X * LATER[:, None]))
    assert now["accuracy_matrix"][0][0] == other["accuracy_matrix"][0][0] > 0.6


def test_a_change_of_scale_never_passes_for_forgetting():
    x = 0.5 * np.random.default_rng(0).normal(size=(400, 4))
    x[:, 0] += 2 * Y
    first, last = replaybench.run(data=(x, Y), method="progressive", test_mask="task", epochs=3)["accuracy_matrix"]
    assert first[0] == last[0] > 0.8


def test_columns_that_hardly_varied_in_the_first_task_do_not_make_later_ones_diverge():
    quiet = np.random.default_rng(1).normal(size=(400, 20)) * np.where(TASK == 1, 1, 1e-4)[:, None]
    assert replaybench.run(data=(np.hstack([X, quiet]), Y, TASK))["status"] == "finished"


def test_later_quantities_change_only_the_unit_of_the_first_tasks_loss():
    def first_loss(y):
        parts = {"train": (X[::2], y[::2], TASK[::2]), "test": (X[1::2], y[1::2], TASK[1::2])}
        return replaybench.run(data=parts, target="regression")["loss_matrix"][0][0] * y[::2].var()

    assert first_loss(X.sum(1)) == pytest.approx(first_loss(X.sum(1) * LATER), rel=1e-4)


def test_sums_follow_the_scale_and_end_as_if_all_had_come_at_once(tmp_path):
    def sums(name, **stream):
        parts = {"train": (X * LATER[:, None], Y), "test": (X[:8] + 1, Y[:8])}
        result = replaybench.run(data=parts, method="slda", out=tmp_path / name, save_model=True, **stream)
        return torch.load(tmp_path / name / result["files"]["model.pt"])

    torch.testing.assert_close(sums("apart", tasks=4), sums("together", tasks=1), rtol=1e-4, atol=1e-3)
