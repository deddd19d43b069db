"""The classifier with an encoder."""

import doctest
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pretrained.samples import TEXTS, own_output, own_states, pictures
from sklearn.model_selection import cross_val_predict

from replaybench import IncrementalClassifier, ReplayBenchError
from replaybench.classifier import estimator
from replaybench.pretrained import hub

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELS = list("xyxyzz")
QUERIES = ["a cat", "my card", "hello there"]


def classifier(encoder=None):
    return IncrementalClassifier(encoder, random_features=64)


def test_texts_are_classified_by_the_encoders_features_in_any_order(bert):
    features, queries = (np.stack([own_states(bert, text).mean(0) for text in texts]) for texts in (TEXTS, QUERIES))
    expected = classifier().fit(features, LABELS).predict_proba(queries)
    model = classifier(bert).partial_fit(pd.Series(TEXTS)[3:], LABELS[3:]).partial_fit(["gone", "too"], ["w", "x"])
    model.partial_fit(pd.DataFrame(TEXTS[:3]), LABELS[:3]).forget(["gone"], ["w"]).forget(["too"], ["x"])
    np.testing.assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-4)
    assert len(pickle.dumps(model)) < 100_000
    assert model.forget(TEXTS[1:], LABELS[1:]).classes_.tolist() == ["x"]


def test_every_form_of_an_image_gives_the_same(vit, tmp_path):
    images = pictures(6)
    features = own_output(vit, images).last_hidden_state[:, 0].numpy()
    model = classifier(vit).fit(images, LABELS)
    expected = model.predict_proba(images)
    np.testing.assert_allclose(expected, classifier().fit(features, LABELS).predict_proba(features), atol=0.02)
    paths, pixels = [tmp_path / f"{row}.png" for row in range(6)], np.stack(images)
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    mixed = [str(paths[0]), paths[1].read_bytes(), images[2].convert("RGBA"), *pixels[3:]]
    for form in (paths, pixels, pixels.transpose(0, 3, 1, 2) / 255, mixed):
        np.testing.assert_allclose(model.predict_proba(form), expected, atol=1e-5)
    grey = pictures(2, "L", (9, 40))
    np.testing.assert_allclose(model.predict_proba(np.stack(grey)), model.predict_proba(grey), atol=1e-5)
    assert len(cross_val_predict(classifier(vit), images, LABELS, cv=2)) == 6


@pytest.mark.parametrize(
    ("encoder", "samples", "message"),
    [
        ("bert", "ab", "put a single one in a list"),
        ("bert", [], "no samples"),
        ("bert", ["a", np.nan], r"X\[1\] is nan"),
        ("bert", np.eye(2), "a table of 2 columns"),
        ("bert", ["こんにちは", "สวัสดี"], "does not know most of the letters"),
        ("bert", ["a " * 300 + ending for ending in "bcd"], "remove the beginning"),
        ("vit", ["no such.png", "b.png"], "cannot read no such.png"),
        ("vit", np.zeros((6, 8, 3), np.uint8), "put a single one in a list"),
        ("vit", [None, None], r"X\[0\] is not an image"),
        ("vit", np.full((2, 8, 8), 200.0), "floats from 0 to 1"),
    ],
)
def test_samples_that_the_encoder_cannot_read_are_refused(request, encoder, samples, message):
    with pytest.raises(ReplayBenchError, match=message):
        classifier(request.getfixturevalue(encoder)).fit(samples, LABELS[: len(samples)])


def test_a_folder_may_move_but_not_change(bert, tmp_path):
    folder, path = shutil.copytree(bert, tmp_path / "first"), tmp_path / "model"
    model = classifier(folder).fit(TEXTS, LABELS)
    model.save(path)
    expected = model.predict_proba(QUERIES)
    assert not any(TEXTS[3].encode(encoding) in path.read_bytes() for encoding in ("utf-8", "utf-32-le"))
    np.testing.assert_allclose(IncrementalClassifier.load(path).predict_proba(QUERIES), expected)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ReplayBenchError, match="give its place as `encoder`"):
        IncrementalClassifier.load(path)
    np.testing.assert_allclose(IncrementalClassifier.load(path, encoder=moved).predict_proba(QUERIES), expected)
    with (moved / "config.json").open("a") as file:
        file.write("\n")
    moved.rename(folder)
    with pytest.raises(ReplayBenchError, match="was fitted with revision"):
        IncrementalClassifier.load(path)


def test_the_hubs_saved_revision_is_used_when_there_is_a_newer_one(bert, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--someone--moving", "a1" * 20, "b2" * 20

    def publish(commit):
        shutil.copytree(bert, repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "modules.json").write_text("[]")
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        hub._snapshot.cache_clear()

    publish(old)
    classifier("someone/moving").fit(TEXTS, LABELS).save(path := tmp_path / "model")
    publish(new)
    assert IncrementalClassifier.load(path).predict(TEXTS).tolist() == LABELS
    with pytest.raises(ReplayBenchError, match="was fitted with revision a1a1"):
        IncrementalClassifier.load(path, encoder="someone/moving")
    shutil.rmtree(repository / "snapshots" / old)
    hub._snapshot.cache_clear()
    with pytest.raises(ReplayBenchError, match="not downloaded"):
        IncrementalClassifier.load(path)


def test_the_docstrings_example_runs():
    assert doctest.testmod(estimator) == (0, 2)


def test_the_text_example_gains_a_class_after_a_restart(bert, tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "classify_texts.py"))["main"](str(bert), tmp_path / "intents")
    assert "refund" in capsys.readouterr().out
    assert IncrementalClassifier.load(tmp_path / "intents").classes_.tolist() == ["delivery", "password", "refund"]


def test_the_image_example_gains_a_class_after_a_restart(vit, tmp_path):
    example = runpy.run_path(str(EXAMPLES / "classify_images.py"))
    example["main"](str(vit), tmp_path / "shapes", per_class=4)
    assert IncrementalClassifier.load(tmp_path / "shapes").class_count_.tolist() == [4, 4, 4]
