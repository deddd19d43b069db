import numpy as np
import pytest
import torch
from internals import trained
from streams import result_of

RNG = np.random.default_rng(0)
Y = np.arange(300) % 4
X = (RNG.normal(size=(300, 5)) @ RNG.normal(size=(5, 5)) + RNG.normal(size=(4, 5))[Y]).astype(np.float32)


@pytest.mark.parametrize("method", ["ncm", "slda"])
@pytest.mark.parametrize("stream", [{"seed": 0}, {"seed": 1, "batch": 7, "scenario": "blurry"}])
def test_the_scores_are_those_of_all_the_data_at_once_in_any_order(method, stream):
    network = trained(data=(X, Y), method=method, standardize=False, **stream).network
    x, y = (np.asarray(values)[network.dataset.part == 0] for values in (network.dataset.x, network.dataset.y))
    x = x.astype(np.float64)
    means = np.stack([x[y == label].mean(0) for label in range(4)])
    if method == "ncm":
        expected = x @ means.T / np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(means, axis=1))
    else:
        within = np.cov((x - means[y]).T, bias=True)
        weights = np.linalg.inv(within + 0.01 * np.trace(within) / 5 * np.eye(5)) @ means.T
        expected = x @ weights - np.diag(means @ weights) / 2
    np.testing.assert_allclose(network.model(torch.from_numpy(x)), expected, atol=1e-9)


def test_unseen_classes_are_never_predicted_and_the_products_are_counted():
    result = result_of(data=(X, Y), method="slda")
    assert result["accuracy_matrix"][0][1] == 0
    assert result["metrics"]["steady_accuracy"] == result["metrics"]["accuracy"]
    assert result["cost"]["flops"] == 240 * 2 * 5 * 5


def test_random_features_separate_what_no_line_does():
    points = np.random.default_rng(0).normal(size=(600, 2)).astype(np.float32)
    rings = points, (np.linalg.norm(points, axis=1) > 1.18).astype(int)
    settings = {"data": rings, "method": "slda", "scenario": "instance"}
    assert result_of(**settings)["metrics"]["accuracy"] < 0.65
    assert result_of(**settings, random_features=100)["metrics"]["accuracy"] > 0.9
