"""Labels, tasks, splits and levels as users write them, turned into numbers that count from 0."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from replaybench.data.dataset import TRAIN
from replaybench.data.formats.table import MISSING, Texts, as_text
from replaybench.data.parts import PART_WORDS
from replaybench.data.reading import Reading
from replaybench.errors import ReplayBenchError

_NUMBER = re.compile(r"[-+]?\d{1,30}(\.\d+)?", re.ASCII)
_LEVEL_WORDS = {"easy": 0, "medium": 1, "hard": 2}

Where = Callable[[int], str]  # Names a row in a message.


def numbered(texts: Sequence[str], names: Sequence[str] = ()) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each text's place among `names`: by default in numeric order if all are numbers, else in alphabetical order."""
    if not names:
        names = sorted(set(texts))
        if all(map(_NUMBER.fullmatch, names)):
            names = sorted(names, key=float)
    places = {name: place for place, name in enumerate(names)}
    return np.fromiter(map(places.__getitem__, texts), np.int64, len(texts)), tuple(names)


def as_texts(values: Sequence[str] | Texts | np.ndarray, origin: object) -> list[str]:
    """One text per sample, from text cells or an array shaped (N,), (N, 1) or one-hot."""
    if not isinstance(values, np.ndarray):
        return list(values)
    if values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim == 0 or values.size != len(values):
        raise ReplayBenchError(f"{origin}: has shape {values.shape}; give one value per sample, or one-hot rows")
    # Items of several types arrive as arrays of one value each.
    return [as_text(value.tolist() if isinstance(value, np.ndarray) else value) for value in values.ravel().tolist()]


def annotated(origin: object, columns: dict[str, list[str]], where: Where, part: np.ndarray | None) -> Reading:
    """A reading, still without samples, from a `label` and optionally `task`, `split` and `level`."""
    columns = {role: _cleaned(texts, role, where) for role, texts in columns.items()}
    notes = _drop_full_stops(columns["label"])
    y, class_names = numbered(columns["label"])
    _refuse_doubtful_classes(class_names, columns["label"], where)
    if "split" in columns:
        stated = _looked_up([text.lower() for text in columns["split"]], PART_WORDS, "split", where)
        if part is not None and len(differing := np.flatnonzero(stated != part)):
            raise ReplayBenchError(f"{where(differing[0])}: its split column contradicts the file's name")
        part = stated
    reading = Reading(origin, (), y, class_names, np.full(len(y), TRAIN, np.int8) if part is None else part, notes)
    if "task" in columns:
        in_order_of_appearance = list(dict.fromkeys(columns["task"]))
        numeric = all(map(_NUMBER.fullmatch, in_order_of_appearance))
        reading.task, reading.task_names = numbered(columns["task"], () if numeric else in_order_of_appearance)
    if "level" in columns:
        texts = [text.lower() for text in columns["level"]]
        known = _LEVEL_WORDS if texts[0] in _LEVEL_WORDS else {str(level): level for level in range(10)}
        reading.level = np.unique(_looked_up(texts, known, "level", where), return_inverse=True)[1]
    return reading


def order_tasks(reading: Reading) -> None:
    """Put names that differ only by one number (`week 2`, `week 10`) or by an ISO date in that order."""
    pieces = [re.split(r"(\d{4}-\d\d(?:-\d\d)?(?!\d)|\d{1,30})", name) for name in reading.task_names]
    if reading.task is not None and len({tuple(piece[::2]) for piece in pieces}) == 1 and len(pieces[0]) == 3:
        order = sorted(range(len(pieces)), key=lambda task: list(map(int, pieces[task][1].split("-"))))
        if not all(map(_NUMBER.fullmatch, reading.task_names)):
            # Plain numbers are already in order, and may be negative.
            reading.task = np.argsort(order)[reading.task]
            reading.task_names = tuple(reading.task_names[task] for task in order)


def name_classes(reading: Reading, names: Sequence[str]) -> None:
    """Replace labels that are positions in `names` by those names."""
    positions = {str(position): name for position, name in enumerate(names)}
    if set(reading.class_names) <= set(positions):
        reading.class_names = tuple(positions[label] for label in reading.class_names)
    elif not set(reading.class_names) <= set(names):
        label = next(label for label in reading.class_names if label not in positions)
        raise ReplayBenchError(f"{reading.origin}: the label {label} is none of its {len(names)} named classes")


def _cleaned(texts: list[str], role: str, where: Where) -> list[str]:
    spellings = {}
    for text in dict.fromkeys(texts):
        if text in MISSING or "\n" in text:
            fault = "spans lines; a quotation mark may be left open" if "\n" in text else f"is missing ({text!r})"
            raise ReplayBenchError(f"{where(texts.index(text))}: the {role} {fault}")
        whole = re.fullmatch(r"([-+]?\d{1,30})(\.0+|,0{1,2})?", text, re.ASCII)
        spellings[text] = str(int(whole[1])) if whole else _whole_in_exponent_form(text)
    return [spellings[text] for text in texts]


def _whole_in_exponent_form(text: str) -> str:
    """numpy.savetxt writes the label 12 as 1.200000000000000000e+01."""
    if re.fullmatch(r"-?\d\.\d+[eE]\+0\d", text, re.ASCII) and float(text).is_integer():
        return str(int(float(text)))
    return text


def _drop_full_stops(labels: list[str]) -> list[str]:
    """Merges "yes." into "yes" if every label has both forms, as in the test part of the Adult data."""
    bare = {label for label in labels if not label.endswith(".")}
    if len(bare) < 2 or {f"{label}." for label in bare} != set(labels) - bare:
        return []
    labels[:] = [label.removesuffix(".") for label in labels]
    return ["every label also occurs with a full stop at its end, which is taken as the same class"]


def _refuse_doubtful_classes(names: Sequence[str], labels: list[str], where: Where) -> None:
    seen: dict[str, str] = {}
    for name in names:
        # Single letters may differ by case on purpose, as in handwriting.
        twin = seen.setdefault(" ".join(name.casefold().split()) if len(name) > 1 else name, name)
        if twin != name:
            raise ReplayBenchError(
                f"{where(labels.index(name))}: the labels {name!r} and {twin!r} differ only in case or spacing; "
                "spell them alike, or further apart"
            )


def _looked_up(texts: list[str], known: dict[str, int], role: str, where: Where) -> np.ndarray:
    for row, text in enumerate(texts):
        if text not in known:
            raise ReplayBenchError(
                f"{where(row)}: the {role} {text!r} is none of {', '.join(known)}; "
                "if the column means something else, rename it or leave it out with --set drop_columns=NAME"
            )
    return np.array([known[text] for text in texts], np.int64)
