"""The forms that a replay_dataset may take."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.integrations.host import is_stream


def check_form(dataset: Any) -> None:
    is_iterable = isinstance(dataset, Iterable) or not is_stream(dataset)
    if not is_iterable or isinstance(dataset, str | bytes | Mapping):
        raise ReplayBenchError(f"replay_dataset must be a list, a Dataset or a stream, not {type(dataset).__name__}")
    if isinstance(dataset, Iterator) and not hasattr(dataset, "__getitem__"):
        raise ReplayBenchError("replay_dataset can be read only once; give a list or an IterableDataset")
    if not is_stream(dataset) and not len(dataset):
        raise ReplayBenchError("replay_dataset has no rows")


def endlessly(stream: Iterable[Any]) -> Iterator[Any]:
    """Unlike itertools.cycle, this keeps no rows in memory."""
    while True:
        is_empty = True
        for row in stream:
            is_empty = False
            yield row
        if is_empty:
            raise ReplayBenchError("replay_dataset has no rows, or can be read only once")


@contextmanager
def naming_old_rows() -> Iterator[None]:
    """A collator's own error does not say whose rows it was given."""
    try:
        yield
    except Exception as error:
        error.add_note("These rows are from replay_dataset, which must be prepared like the new data.")
        raise


def check_class_names(old: Any, new: Any) -> None:
    """Data sets that were encoded apart give one number to different classes."""
    new_names = _class_names(new)
    for column, names in _class_names(old).items():
        others = new_names.get(column, [])
        for number, (name, other) in enumerate(zip(names, others, strict=False)):
            if name != other:
                raise ReplayBenchError(
                    f"{column} {number} means {name!r} in replay_dataset, but {other!r} in the new data; "
                    "encode both from their names with one ClassLabel that lists every class"
                )


def _class_names(dataset: Any) -> dict[str, list[str]]:
    features = getattr(dataset, "features", None)
    names = {}
    for column, feature in features.items() if isinstance(features, Mapping) else ():
        feature = getattr(feature, "feature", feature)  # Tags are a list of classes.
        if classes := getattr(feature, "names", None):
            names["label" if column == "labels" else column] = classes  # Collators take these for one column.
    return names
