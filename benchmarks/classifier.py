"""The figures of docs/classifier.md. Needs replaybench[hf], and for the last table adaptive-classifier.

    OMP_NUM_THREADS=1 python -m benchmarks.classifier BANKING77_FOLDER FEATURES_FOLDER

The first folder holds train.csv and test.csv. Features are kept in the second, so that each file is encoded once.
Times are the process's CPU time.
"""

import argparse
import csv
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from replaybench import IncrementalClassifier
from replaybench.classifier.inputs import reader_of
from replaybench.methods.moments import Discriminant
from replaybench.pretrained.hub import resolve

TEXT_ENCODER, IMAGE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"


def encoded(samples, encoder=TEXT_ENCODER):
    return reader_of(resolve(encoder), "cpu").features(list(samples), is_learning=False)


def cached(path, samples, encoder=TEXT_ENCODER):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, encoded(samples, encoder))
    return np.load(path)


class Texts:
    """One of Banking77's files, shuffled. Its classes are numbered in a random order."""

    def __init__(self, file, scratch):
        with file.open(encoding="utf-8", newline="") as lines:
            texts, names = np.array([(row["text"], row["category"]) for row in csv.DictReader(lines)], object).T
        features = cached(scratch / f"{file.stem}.npy", texts)
        classes, y = np.unique(names, return_inverse=True)
        y = np.random.default_rng(0).permutation(len(classes))[y]
        order = np.random.default_rng(1).permutation(len(y))
        self.texts, self.x, self.y = texts[order], features[order], y[order]
        self.rank = np.array([(self.y[:row] == label).sum() for row, label in enumerate(self.y)])  # Within its class.


def on_features(random_features=2000):
    """The classifier that an encoder would give, for features that are already there."""
    return IncrementalClassifier(random_features=random_features)


def logistic():
    return LogisticRegression(C=10, max_iter=1000)


def show(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells):
    print()
    show(*cells)
    print("|---" * len(cells) + "|")


def quality(probabilities, y):
    """Accuracy, mean confidence, and the expected calibration error over ten bins of equal width."""
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == y
    gaps = np.bincount(np.minimum(10 * confidence, 9).astype(int), confidence - is_right)
    return [f"{100 * figure:.1f}" for figure in (is_right.mean(), confidence.mean(), np.abs(gaps).sum() / len(y))]


def accuracy_table(train, test):
    header("Banking77", "Accuracy", "Mean confidence", "Calibration error")
    for name, random_features in (("All texts, in 11 batches of 7 classes", 2000), ("With `random_features=0`", 0)):
        model = on_features(random_features)
        for batch in range(11):
            model.partial_fit(train.x[train.y // 7 == batch], train.y[train.y // 7 == batch])
        show(name, *quality(model.predict_proba(test.x), test.y))
    for count in (20, 5, 1):
        model = on_features().fit(train.x[train.rank < count], train.y[train.rank < count])
        show(f"{count} of each class", *quality(model.predict_proba(test.x), test.y))


def uneven_table(train, test):
    header("Texts in each small class", "Small classes", "Large classes", "Plain LDA: small", "Plain LDA: large")
    for count in (1, 5, 20):
        rows, is_small = (train.y >= 19) | (train.rank < count), test.y < 19
        plain = Discriminant(train.x.shape[1], 77, ridge=0.01, random_features=0)
        plain(torch.from_numpy(train.x[rows]), torch.from_numpy(train.y[rows]))
        ours = on_features().fit(train.x[rows], train.y[rows]).predict(test.x)
        outcomes = ours == test.y, plain(torch.from_numpy(test.x)).argmax(1).numpy() == test.y
        show(str(count), *(f"{100 * right[part].mean():.1f}" for right in outcomes for part in (is_small, ~is_small)))


def unseen_table(train, test):
    header("Known classes", "AUROC", "Threshold", "Unseen refused", "Known refused", "Accuracy on the other known")
    for known in (60, 5):
        probabilities = on_features().fit(train.x[train.y < known], train.y[train.y < known]).predict_proba(test.x)
        confidence, is_known, is_right = probabilities.max(1), test.y < known, probabilities.argmax(1) == test.y
        for threshold in (0.5, 0.7, 0.9):
            is_refused = confidence < threshold
            shares = is_refused[~is_known], is_refused[is_known], is_right[is_known & ~is_refused]
            area = roc_auc_score(is_known, confidence)
            show(str(known), f"{area:.2f}", str(threshold), *(f"{100 * share.mean():.1f}" for share in shares))


def other_data_table(images, scratch):
    header("Cross-validated", "Accuracy", "Mean confidence", "Calibration error", "Logistic regression's accuracy")
    scaled = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    tables = {"Digits": load_digits, "Wine": load_wine, "Breast cancer": load_breast_cancer}
    problems = {name: (*load(return_X_y=True), IncrementalClassifier(), scaled) for name, load in tables.items()}
    if images:
        files = sorted(images.rglob("*.png"))
        every_other = sorted({file.parent.name for file in files})[::2]
        files = [file for file in files if file.parent.name in every_other]
        x, y = cached(scratch / "images.npy", files, IMAGE_ENCODER), [every_other.index(f.parent.name) for f in files]
        problems[images.name] = x / np.linalg.norm(x, axis=1, keepdims=True), np.array(y), on_features(), logistic()
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    for name, (x, y, ours, other) in problems.items():
        theirs = (cross_val_predict(other, x, y, cv=folds) == y).mean()
        show(name, *quality(cross_val_predict(ours, x, y, cv=folds, method="predict_proba"), y), f"{100 * theirs:.1f}")


def timed(work):
    start = time.process_time()
    work()
    return f"{time.process_time() - start:.2f} s"


def megabytes(save):
    with tempfile.TemporaryDirectory() as folder:
        save(str(Path(folder, "model")))
        return f"{sum(file.stat().st_size for file in Path(folder).rglob('*') if file.is_file()) / 1e6:.1f} MB"


def comparison_table(train, test, per_class):
    """The last class comes alone, with 20 texts. Its time includes encoding them, and one prediction afterwards."""
    header(f"{per_class or 'All'} texts of each class", "Accuracy", "Adding a class", "Kept")
    old, new = (train.y < 76) & (train.rank < (per_class or np.inf)), (train.y == 76) & (train.rank < 20)
    asked = test.rank < (10 if per_class else np.inf)
    encoded(["This loads the encoder."])

    def row(name, predicted, seconds, save):
        show(name, f"{100 * np.mean(predicted == test.y[asked]):.1f}", seconds, megabytes(save))

    def added(model):
        return model.partial_fit(encoded(train.texts[new]), train.y[new]).predict(encoded(test.texts[:1]))

    def refitted():
        x = np.concatenate([train.x[old], encoded(train.texts[new])])
        return refit.fit(x, np.concatenate([train.y[old], train.y[new]])).predict(encoded(test.texts[:1]))

    for name, random_features in (("`IncrementalClassifier`", 2000), ("With `random_features=0`", 0)):
        model = on_features(random_features).fit(train.x[old], train.y[old])
        seconds = timed(lambda model=model: added(model))
        row(name, model.predict(test.x[asked]), seconds, model.save)
    refit = logistic()
    seconds = timed(refitted)
    kept = train.x[old | new], train.y[old | new]
    row("Logistic regression, refitted", refit.predict(test.x[asked]), seconds, lambda path: np.savez(path, *kept))
    if per_class and find_spec("adaptive_classifier"):
        row("adaptive-classifier", *adaptive_classifier(train, old, new, test.texts[asked]))


def adaptive_classifier(train, old, new, questions):
    from adaptive_classifier import AdaptiveClassifier

    torch.manual_seed(0)
    model = AdaptiveClassifier(TEXT_ENCODER, device="cpu", use_onnx=False)

    def add(rows):
        model.add_examples(list(train.texts[rows]), [str(label) for label in train.y[rows]])

    add(old)
    seconds = timed(lambda: (add(new), model.predict(questions[0])))
    predicted = np.array([int(model.predict(question)[0][0]) for question in questions])
    return predicted, seconds, lambda path: model.save(path, include_onnx=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("--images", type=Path, help="PNG files in a folder for each class; needs timm")
    given = parser.parse_args()
    parts = [Texts(given.banking77 / name, given.features) for name in ("train.csv", "test.csv")]
    accuracy_table(*parts)
    uneven_table(*parts)
    unseen_table(*parts)
    other_data_table(given.images, given.features)
    comparison_table(*parts, per_class=None)
    comparison_table(*parts, per_class=10)
