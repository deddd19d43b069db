"""`IncrementalClassifier`, the scikit-learn estimator."""

import copy
import os
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from replaybench.classifier import saving
from replaybench.classifier.inputs import listed, reader_of
from replaybench.classifier.labels import joined, labels_of
from replaybench.classifier.summary import Summary
from replaybench.data.intake import ModelReference
from replaybench.errors import ReplayBenchError, check_type, whole
from replaybench.pretrained.hub import Pretrained, resolve
from replaybench.pretrained.loading import reopened

_RANDOM_FEATURES = 2000
_LEARNED = ("_summary", "_pretrained", "_settings", "n_features_in_", "feature_names_in_")

PathLike = str | os.PathLike[str]


class IncrementalClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that takes new samples and new classes at any time, and does not forget the old ones.

    It is linear discriminant analysis on the features of a frozen encoder, and keeps only sums of those features. So
    any order and any batching of the samples give the same model, within rounding. All classes count as equally
    likely, however many samples they have.

    Args:
        encoder: A text or image model, by its name on the Hugging Face Hub or its folder. It needs `replaybench[hf]`.
            Without one, the samples are rows of numbers, in any units.
        random_features: How many random Fourier features each sample is mapped to, after it is scaled to unit length.
            This suits embeddings, and not tables. With 0 the classifier is linear. "auto" means 2,000 with an encoder
            and 0 without. Memory grows with the square of this number.
        device: Where the encoder runs, such as "cpu" or "cuda:1". "auto" takes a GPU if there is one.

    Attributes:
        n_features_in_: The number of columns, if there is no encoder.
        feature_names_in_: Their names, if they came in a data frame.

    Examples:
        >>> model = IncrementalClassifier().fit([[0, 0], [0, 1], [5, 5], [5, 6]], ["low", "low", "high", "high"])
        >>> model.partial_fit([[9, 0]], ["wide"]).predict([[8, 1], [1, 1]]).tolist()
        ['wide', 'low']
    """

    _summary: Summary
    _pretrained: Pretrained | None

    def __init__(
        self, encoder: PathLike | None = None, *, random_features: int | Literal["auto"] = "auto", device: str = "auto"
    ) -> None:
        self.encoder = encoder
        self.random_features = random_features
        self.device = device

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted. They name the columns of `predict_proba`, and a new class can move the others."""
        check_is_fitted(self)
        return self._summary.classes.copy()

    @property
    def class_count_(self) -> np.ndarray:
        """How many samples each of `classes_` has."""
        check_is_fitted(self)
        return self._summary.counts

    def fit(self, X: Any, y: Any) -> Self:
        """Learns these samples, and drops all that was learned before. If it fails, the model is unchanged.

        Args:
            X: The samples, as for `partial_fit`.
            y: Their labels.

        Returns:
            The classifier itself.
        """
        fresh = copy.copy(self)
        fresh._unlearn_all()
        fresh._settings = self._checked_settings()
        encoder, random_features = fresh._settings
        fresh._pretrained = None if encoder is None else resolve(encoder)
        x, labels = fresh._samples(X, y, is_learning=True, is_first=True)
        empty = Summary.empty(labels[:0], x.shape[1], random_features, bool(encoder or random_features))
        fresh._summary = empty.with_samples(x, labels)
        self.__dict__ = fresh.__dict__
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learns these samples beside the earlier ones. If it fails, the model is unchanged.

        A sample that is given twice counts twice, so one pass over the data is enough.

        Args:
            X: For a text encoder, a list of strings. For an image encoder, a list of paths, PIL images, files' bytes or
                arrays, or one array of images. Without an encoder, an array or a data frame with a row for each sample.
            y: A label for each sample: all strings, all whole numbers, all booleans or all dates. Any may be new.
            classes: Not needed. If it is given, as scikit-learn's tools do, a label outside it is refused.

        Returns:
            The classifier itself.

        Raises:
            ReplayBenchError: If a sample or a label cannot be used, or a setting changed since the first call.
        """
        if classes is not None:
            allowed = labels_of(classes)
            if len(others := np.setdiff1d(joined(allowed, labels_of(y)), allowed)):
                raise ReplayBenchError(f"the label {others[0]} is not among the given classes; leave out `classes`")
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        self._summary = self._summary.with_samples(*self._samples(X, y, is_learning=True))
        return self

    def forget(self, X: Any, y: Any) -> Self:
        """Takes samples out, as if they had never been learned. A class goes with its last sample.

        Give only samples that were learned, with the labels that they had. The model holds no list of them, so it
        notices a stranger only if the sums become impossible. One that passes counts as a sample of weight -1, until
        `partial_fit` of the same sample undoes that.

        Args:
            X: The samples, as for `partial_fit`.
            y: The labels under which they were learned.

        Returns:
            The classifier itself. It is unfitted again if no sample remains.

        Raises:
            ReplayBenchError: If it can be seen that a sample was not learned. The model is then unchanged.
        """
        check_is_fitted(self)
        summary = self._summary.without_samples(*self._samples(X, y, is_learning=False))
        if len(summary.classes):
            self._summary = summary
        else:
            self._unlearn_all()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each sample.

        The first prediction after a change also solves for the new weights, so it takes longer.

        Args:
            X: The samples, as for `partial_fit`.

        Returns:
            An array with one of `classes_` for each sample.
        """
        check_is_fitted(self)
        return self._summary.predictions(self._features(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, for each sample.

        They grow more even as a sample lies farther from every class, so a low maximum suggests "none of these".

        Args:
            X: The samples, as for `partial_fit`.

        Returns:
            An array with a row for each sample and a column for each of `classes_`. Each row sums to 1.
        """
        check_is_fitted(self)
        return self._summary.probabilities(self._features(X))

    def save(self, path: PathLike) -> None:
        """Writes the classifier to one file of plain data. If that fails, an earlier file stays whole.

        The file names the encoder and its revision, and does not hold its weights. It holds sums, and no text or image.
        But the sum of a class with one sample is that sample's features, so guard the file as you guard the data.

        Args:
            path: The file to write. No suffix is added, and missing folders are made.
        """
        check_is_fitted(self)
        self._refuse_changed_settings()
        pretrained, columns = self._pretrained, getattr(self, "feature_names_in_", None)
        description = saving.Description(
            encoder=pretrained.name if pretrained else None,
            revision=pretrained.revision if pretrained else None,
            is_folder=bool(pretrained and pretrained.users_folder),
            random_features="auto" if self.random_features == "auto" else int(self.random_features),
            columns=None if columns is None else columns.tolist(),
        )
        saving.write(_path_of(path), description, self._summary)

    @classmethod
    def load(cls, path: PathLike, *, encoder: PathLike | None = None, device: str = "auto") -> Self:
        """Opens a file that `save` wrote, ready to predict and to learn more. No code from the file is run.

        An encoder from the Hub is fetched at the saved revision, even if there is a newer one.

        Args:
            path: The file.
            encoder: Where the encoder is now, if its folder has moved.
            device: Where the encoder runs.

        Returns:
            The classifier.

        Raises:
            ReplayBenchError: If the file is damaged or of a newer format, or the encoder has another revision.
        """
        description, summary = saving.read(_path_of(path))
        pretrained = _saved_encoder(description, encoder, path)
        model = cls(pretrained.name if pretrained else None, device=device)
        model.set_params(random_features=description.random_features)
        model._summary, model._pretrained, model._settings = summary, pretrained, model._checked_settings()
        if pretrained is None:
            model.n_features_in_ = len(summary.moments.frequencies)
        if description.columns is not None:
            model.feature_names_in_ = np.array(description.columns, dtype=object)
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_summary")

    def _unlearn_all(self) -> None:
        self.__dict__ = {name: value for name, value in vars(self).items() if name not in _LEARNED}

    def _checked_settings(self) -> tuple[str | None, int]:
        check_type("encoder", self.encoder, str | os.PathLike | None, "a model's name or folder")
        encoder = None if self.encoder is None else os.fspath(self.encoder)
        if isinstance(self.random_features, str) and self.random_features == "auto":
            return encoder, 0 if encoder is None else _RANDOM_FEATURES
        return encoder, whole("random_features", self.random_features, least=0)

    def _refuse_changed_settings(self) -> None:
        if self._checked_settings() != self._settings:
            raise ReplayBenchError("encoder and random_features cannot change once samples are learned; call fit again")

    def _samples(self, X: Any, y: Any, is_learning: bool, is_first: bool = False) -> tuple[np.ndarray, np.ndarray]:
        labels = labels_of(y)  # First, since encoding may take long.
        return self._features(X, len(labels), is_learning, is_first), labels

    def _features(
        self, X: Any, n_labels: int | None = None, is_learning: bool = False, is_first: bool = False
    ) -> np.ndarray:
        self._refuse_changed_settings()
        samples: Any = listed(X) if self._pretrained else self._table(X, is_first)
        if n_labels not in (None, len(samples)):
            raise ReplayBenchError(f"X has {len(samples):,} samples, but y has {n_labels:,} labels")
        if self._pretrained is None:
            return samples
        return reader_of(self._pretrained, str(self.device)).features(samples, is_learning)

    def _table(self, X: Any, is_first: bool) -> Any:
        try:
            return validate_data(self, X, reset=is_first, dtype=[np.float64, np.float32])
        except np.exceptions.DTypePromotionError:
            raise ReplayBenchError("X has a column that is not numbers, such as dates; convert or drop it") from None
        except ValueError as error:
            hint = "; texts and images need an encoder" if "could not convert string" in str(error) else ""
            raise ReplayBenchError(f"{error}{hint}") from None


def _path_of(path: PathLike) -> Path:
    check_type("path", path, str | os.PathLike, "a file's path")
    if (file := Path(path).expanduser()).is_dir():
        raise ReplayBenchError(f"{file} is a folder; give the path of a file")
    return file


def _saved_encoder(saved: saving.Description, given: PathLike | None, path: PathLike) -> Pretrained | None:
    check_type("encoder", given, str | os.PathLike | None, "a model's name or folder")
    if saved.encoder is None or saved.revision is None:
        if given is not None:
            raise ReplayBenchError(f"{path} was fitted without an encoder, so it cannot take one")
        return None
    return reopened(ModelReference(saved.encoder, saved.revision, saved.is_folder), given, path, "encoder")
