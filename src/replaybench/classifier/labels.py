"""Users' labels as an array that sorts, compares and saves without pickling."""

import datetime
from enum import Enum
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from replaybench.errors import ReplayBenchError, shown

# By the kind of a NumPy type.
_KINDS = {"U": "strings", "S": "bytes", "b": "booleans", "M": "dates"} | dict.fromkeys("iuf", "numbers")
_ALLOWED = "labels must be strings, whole numbers, booleans or dates"


def labels_of(y: Any) -> np.ndarray:
    if y is None:
        raise ReplayBenchError("the classifier requires y to be passed, but the target y is None")
    # A list is read as objects, because NumPy would turn ["a", 1] into strings.
    labels = np.asarray(y) if hasattr(y, "__array__") else np.asarray(y, dtype=object)
    if labels.shape[1:] not in ((), (1,)) or not labels.ndim:
        raise ReplayBenchError(f"y should be a 1d array or a list, with one label for each sample, not {shown(y)}")
    labels = column_or_1d(labels, warn=True) if labels.ndim == 2 else labels
    if labels.dtype.kind in "OT":
        scalars = [_scalar(label) for label in labels]
        _refuse_mixed({_KINDS[scalar.dtype.kind] for scalar in scalars})
        labels = np.array(scalars)
    if labels.dtype.kind not in _KINDS:
        kind = "Complex data" if labels.dtype.kind == "c" else f"The type {labels.dtype} is"
        raise ReplayBenchError(f"{kind} not supported in y; {_ALLOWED}")
    if labels.dtype.kind in "fM" and not (is_there := np.isfinite(labels)).all():
        raise ReplayBenchError(f"y[{is_there.argmin()}] is {labels[is_there.argmin()]}; every sample needs a label")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ReplayBenchError(f"Unknown label type: y is continuous, with {labels[labels % 1 > 0][0]}; {_ALLOWED}")
    return _signed(labels)


def _scalar(label: Any) -> np.ndarray:
    if isinstance(label, Enum) and label == label.value:
        label = label.value
    is_naive_date = isinstance(label, datetime.date) and not getattr(label, "tzinfo", None)
    if np.isscalar(label) or is_naive_date:
        scalar = np.asarray(np.datetime64(label) if is_naive_date else label)
        if scalar.dtype.kind in _KINDS:
            return _signed(scalar)
    raise ReplayBenchError(f"Unknown label type: y holds {shown(label)}; {_ALLOWED}")


def _signed(labels: np.ndarray) -> np.ndarray:
    """Beside signed numbers, NumPy would round the widest unsigned ones to floats."""
    if labels.dtype != np.uint64:
        return labels
    if (labels > np.iinfo(np.int64).max).any():
        raise ReplayBenchError(f"the label {labels.max()} is too large; give such labels as strings")
    return labels.astype(np.int64)


def _refuse_mixed(kinds: set[str]) -> None:
    if len(kinds) > 1:
        raise ReplayBenchError(
            f"the labels mix {' and '.join(sorted(kinds))}; give all of them as one type, and leave none missing"
        )


def joined(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The sorted classes among both."""
    _refuse_mixed({_KINDS[classes.dtype.kind], _KINDS[labels.dtype.kind]})
    return np.union1d(classes, labels)
