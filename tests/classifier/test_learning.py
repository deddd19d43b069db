"""The classifier on plain features."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from replaybench import IncrementalClassifier, ReplayBenchError


def blobs(counts, width=5, apart=3.0, seed=0):
    """The classes' true means depend only on their number and the width."""
    y = np.repeat(np.arange(len(counts)), counts)
    means = apart * np.random.default_rng(99).normal(size=(len(counts), width))
    return means[y] + np.random.default_rng(seed).normal(size=(len(y), width)), y


def assert_same(model, other, x, atol=1e-6):
    assert model.classes_.tolist() == other.classes_.tolist()
    assert model.class_count_.tolist() == other.class_count_.tolist()
    np.testing.assert_allclose(model.predict_proba(x), other.predict_proba(x), atol=atol)


@parametrize_with_checks([IncrementalClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@st.composite
def problems(draw):
    """Small and uneven classes, and columns that are constant, rarely set, tiny or far from zero."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    counts = draw(st.lists(st.sampled_from([1, 1, 2, 3, 12]), min_size=2, max_size=5))
    x, y = blobs([*counts, 9], draw(st.sampled_from([1, 4, 30])), apart=1, seed=rng)
    x = np.column_stack([x, np.full(len(y), 0.1), 0.3 * (y == 0), 1e-6 * x[:, 0] ** 2, 1e6 + rng.normal(size=len(y))])
    random_features = draw(st.sampled_from([0, 40]))
    x = x[:, :-1] if random_features else x
    is_learned = y < len(counts)
    return {"random_features": random_features}, x[is_learned], y[is_learned], x, rng


@given(problems(), st.integers(1, 8))
def test_any_order_any_batching_and_reloading_give_the_model_of_one_fit(tmp_path_factory, problem, batches):
    settings, x, y, queries, rng = problem
    model, path = IncrementalClassifier(**settings), tmp_path_factory.getbasetemp() / "reloaded"
    for rows in np.array_split(rng.permutation(len(y)), min(batches, len(y))):
        model.partial_fit(x[rows], y[rows]).predict(queries)
        if rng.random() < 0.3:
            model.save(path)
            model = IncrementalClassifier.load(path)
    assert_same(model, IncrementalClassifier(**settings).fit(x, y), queries)


@given(problems(), st.integers(1, 4))
def test_forgetting_gives_the_model_that_never_learned_them(problem, batches):
    settings, x, y, queries, rng = problem
    kept, gone = np.split(rng.permutation(len(y)), [rng.integers(1, len(y))])
    model = IncrementalClassifier(**settings).fit(x, y)
    for rows in np.array_split(gone, min(batches, len(gone))):
        model.forget(x[rows], y[rows]).predict(queries)
    assert_same(model, IncrementalClassifier(**settings).fit(x[kept], y[kept]), queries, atol=1e-5)


def test_forgetting_a_mistyped_row_restores_its_column():
    x, y = blobs([200, 200], width=2, apart=1)
    typo = [[99_999.0, 0.0]]
    model = IncrementalClassifier().fit(x, y).partial_fit(typo, [0]).forget(typo, [0])
    assert_same(model, IncrementalClassifier().fit(x, y), x, atol=1e-5)


def test_forgetting_everything_leaves_an_unfitted_model():
    x, y = blobs([3, 1])
    model = IncrementalClassifier().fit(x, y).forget(x, y)
    with pytest.raises(NotFittedError):
        model.predict(x)
    assert model.partial_fit([[1.0]], ["other"]).predict([[2.0]]).tolist() == ["other"]


@pytest.mark.parametrize("random_features", [0, 100])
def test_forgetting_what_was_not_learned_is_refused(random_features):
    (x, y), (strangers, _) = blobs([8, 8, 1], width=50), blobs([8, 8, 1], width=50, seed=1)
    model = IncrementalClassifier(random_features=random_features).fit(x, y).forget(x[:1], [0])
    before = model.predict_proba(strangers)
    for samples, labels, cause in [
        (x[1:2], [7], "there is no class 7"),
        (x[[16, 16]], [2, 2], "class 2 has 1 samples, not 2"),
        (strangers[16:], [2], "not the samples that class 2 learned"),
        (strangers[:1], [0], "were not learned"),
        (x[1:2], [1], "under these labels"),
        (x[:1], [0], "forgotten already"),
        (np.vstack([x[1:4], strangers[:1]]), [0] * 4, "were not learned"),
    ]:
        with pytest.raises(ReplayBenchError, match=f"nothing was forgotten: .*{cause}"):
            model.forget(samples, labels)
    assert (model.predict_proba(strangers) == before).all()


def test_a_stranger_that_cannot_be_seen_does_little_harm_and_can_be_undone():
    (x, y), (strangers, labels) = blobs([100, 100], apart=1), blobs([100, 100], apart=1, seed=1)
    model, clean = (IncrementalClassifier().fit(x, y) for _ in range(2))
    model.forget(strangers[:1], [0])
    assert abs(model.score(strangers, labels) - clean.score(strangers, labels)) < 0.02
    assert_same(model.partial_fit(strangers[:1], [0]), clean, strangers)


@pytest.mark.parametrize("random_features", [0, 400])
def test_a_class_of_one_sample_is_predicted_beside_large_ones(random_features):
    x, y = blobs([1, 300, 300, 300], width=100, apart=0.7)
    queries, labels = blobs([100] * 4, width=100, apart=0.7, seed=1)
    predicted = IncrementalClassifier(random_features=random_features).fit(x, y).predict(queries)
    assert min((predicted[labels == label] == label).mean() for label in range(4)) > 0.85


def test_one_sample_of_every_class_is_enough():
    model = IncrementalClassifier().fit(*blobs([1, 1], width=100, apart=1))
    assert model.score(*blobs([100, 100], width=100, apart=1, seed=1)) > 0.95


def test_one_class_and_equal_samples_give_plain_answers():
    assert IncrementalClassifier().fit([[1, 2]], ["a"]).predict_proba([[9, 9]]).tolist() == [[1]]
    assert IncrementalClassifier().fit([[0.1]] * 3, list("abb")).predict_proba([[9]]).tolist() == [[0.5, 0.5]]


def test_a_far_class_does_not_blur_two_near_ones():
    x = np.random.default_rng(0).normal(size=(90, 2))
    x[:, 0] += np.array([0, 8, 5000])[y := np.arange(90) % 3]
    assert IncrementalClassifier().fit(x, y).predict_proba(x)[np.arange(90), y].mean() > 0.97


def test_a_tables_units_do_not_matter():
    x, y = load_wine(return_X_y=True)
    odd_units = FunctionTransformer(lambda rows: rows * 10.0 ** np.arange(-6, 7) + 1e3)
    assert cross_val_score(IncrementalClassifier(), x, y).mean() > 0.96
    assert cross_val_score(make_pipeline(odd_units, IncrementalClassifier()), x, y).mean() > 0.96


@pytest.mark.parametrize(("samples", "random_features"), [(50, 0), (900, 0), (900, 500)])
def test_probabilities_are_calibrated_and_low_for_an_unseen_class(samples, random_features):
    x, y = load_digits(return_X_y=True)
    known, (train, test) = y < 8, np.split(np.random.default_rng(0).permutation(len(y)), [samples])
    model = IncrementalClassifier(random_features=random_features).fit(x[train][known[train]], y[train][known[train]])
    confidence = model.predict_proba(x[test]).max(1)
    accuracy = model.score(x[test][known[test]], y[test][known[test]])
    assert abs(confidence[known[test]].mean() - accuracy) < 0.07
    assert np.median(confidence[~known[test]]) < np.quantile(confidence[known[test]], 0.3)


def test_a_sample_far_from_every_class_gets_even_probabilities():
    x, y = blobs([50, 50, 50])
    assert IncrementalClassifier().fit(x, y).predict_proba(1000 * x[:1]).max() < 0.4


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        ([[1, 2], [3, np.nan]], ["a", "b"], "NaN"),
        ([[1, 2], [3, 1e200]], ["a", "b"], "do not fit a float"),
        ([[1, 2, 3]], ["a", "b"], "features|1 samples, but y has 2"),
        (["some text"], ["a"], "need an encoder"),
        ([[1, 2], [3, 4]], ["a", 1], "mix numbers and strings"),
        ([[1, 2], [3, 4]], ["a", None], "y holds None"),
        ([[1, 2], [3, 4]], pd.Series(["a", None], dtype="category"), "leave none missing"),
        ([[1, 2], [3, 4]], [1, np.nan], r"y\[1\] is nan"),
        ([[1, 2], [3, 4]], [1, 2**63], "too large"),
        ([[1, 2], [3, 4]], "ab", "one label for each sample"),
        ([[1, 2], [3, 4]], [("a", "b"), ("a", "c")], "one label for each sample"),
    ],
)
def test_a_failed_call_loses_nothing(method, samples, labels, message):
    x, y = blobs([5, 5], width=2)
    model = IncrementalClassifier().fit(x, y.astype(str))
    with pytest.raises(ReplayBenchError, match=message):
        getattr(model, method)(samples, labels)
    assert_same(model, IncrementalClassifier().fit(x, y.astype(str)), x, atol=0)


def test_an_interrupted_call_loses_nothing(monkeypatch):
    x, y = blobs([5, 5])
    model = IncrementalClassifier().fit(x, y)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "addmm", interrupt)  # The counts have been added by then.
        model.partial_fit(x, y + 1)
    assert_same(model, IncrementalClassifier().fit(x, y), x, atol=0)


def test_what_cannot_go_on_from_the_earlier_calls_is_refused():
    model = IncrementalClassifier().fit([[0], [1]], [0, 1])
    with pytest.raises(ReplayBenchError, match="mix numbers and strings"):
        model.partial_fit([[2]], ["1"])
    with pytest.raises(ReplayBenchError, match="not among the given classes"):
        model.partial_fit([[2]], [2], classes=[0, 1])
    with pytest.raises(ReplayBenchError, match="cannot change"):
        model.set_params(random_features=10).partial_fit([[2]], [2])
    with pytest.raises(ReplayBenchError, match="at most 12,288 features"):
        model.set_params(random_features=10**6).fit([[2]], [2])


def test_fitting_leaves_torchs_random_numbers_alone():
    before = torch.get_rng_state()
    IncrementalClassifier(random_features=10).fit(*blobs([2, 2]))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_buffer_and_the_command_do_not_load_scikit_learn():
    program = "import sys, replaybench.cli; from replaybench import ReplayBuffer; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
