"""Which of a source's identifiers names the entity, such as a patient, whose rows must stay in one part."""

import re
from collections.abc import Sequence

import numpy as np

from replaybench.data.dataset import TEST, TRAIN
from replaybench.errors import ReplayBenchError

# Two values of `group_column` name no column: "none" splits row by row, and "copies" keeps only copies together.
NO_GROUPS, ONLY_COPIES = "none", "copies"
_FEWEST_ENTITIES = 10  # An identifier with fewer values may as well be a category.
# A study may have only a few people, so fewer than ten of these still count as entities.
_PERSONS = "patient|subj|subject|participant|person|speaker|user|writer"
_ENTITIES = f"{_PERSONS}|customer|client|student|author|account|household|session|recording|group"
_ENDING = r"_?(id|uuid|identifier|idx|index|ref|hash|no|nr|nbr|num|number|code|key|name|#)\.?"
# `groups` is scikit-learn's name for them.
_PERSON_NAME = re.compile(f"(.*[_.])?({_PERSONS}){_ENDING}|{_PERSONS}|groups")
_ENTITY_NAME = re.compile(f"(.*[_.])?({_ENTITIES}){_ENDING}|({_ENTITIES})s?|mrn")
_ID_NAME = re.compile(f"(.*[_.])?({_ENTITIES})?(id|uuid|identifier)")
_PERSON_OR_CATEGORY = ("subject", "user", "name")  # These may hold people, or categories such as maths and history.
WHOLE_NAMES = ("name", "full_name", "fullname")  # First or last names alone are left out, since strangers share them.

Identifiers = dict[str, np.ndarray]  # By name: a number for each row's value, and -1 where it is missing.


def name_in_words(name: str) -> str:
    """`PatientID`, `Patient ID` and `patient_id` are one name."""
    return re.sub(r"[\s_-]+", "_", re.sub("(?<=[a-z])(?=[A-Z])", "_", name.strip())).casefold()


def names_entity(name: str) -> bool:
    return bool(_ENTITY_NAME.fullmatch(name_in_words(name)))


def names_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name_in_words(name)))


def holds_entities(name: str, cells: Sequence[str], kinds: int) -> bool:
    """Whether a field that is named like an entity really holds entities. `kinds` counts its different values.

    The name is not enough: a `group` may be control or treatment, and a `subject` an email's first line.
    """
    if sum(len(cell.split()) for cell in cells) > 3 * len(cells):
        return False
    are_codes = all(len(cell) <= 2 or re.search(r"\d", cell) for cell in cells)
    are_persons = _names_person(name) and (are_codes or not may_be_persons(name, kinds))
    return kinds >= _FEWEST_ENTITIES or (kinds > 2 and are_persons)


def may_be_persons(name: str, kinds: int) -> bool:
    """Whether a field with a few different words could hold people rather than a category."""
    return name_in_words(name) in _PERSON_OR_CATEGORY and kinds > 2


def holds_recurring_names(name: str, kinds: int, rows: int) -> bool:
    """Whether people's names recur so often that they group the rows. A few namesakes are not enough."""
    return name_in_words(name) in WHOLE_NAMES and _FEWEST_ENTITIES <= kinds <= rows / 2


def _names_person(name: str) -> bool:
    return bool(_PERSON_NAME.fullmatch(name_in_words(name)))


def choose_entity(origin: object, identifiers: Identifiers, part: np.ndarray, labels: list[np.ndarray]) -> str | None:
    """The name of the identifier whose rows belong together. `labels` are the classes and the tasks."""
    names = [name for name, codes in identifiers.items() if _links_rows(codes, part, labels)]
    many = [name for name in names if _count(identifiers[name]) >= _FEWEST_ENTITIES or _names_person(name)]
    ranked = ([*filter(names_entity, many)], [*filter(names_id, many)], many)
    likely = next(filter(None, ranked), [])
    for name in likely:  # Prefer the widest: keeping patients whole also keeps their visits whole.
        if all(_decides(identifiers[other], identifiers[name]) for other in likely):
            return name
    # An id with few values is usually a category, such as a region. But if it determines the label, it may number a few
    # entities, such as a lab's mice.
    doubtful = likely or [name for name in names if names_entity(name) or _gives_away(identifiers[name], labels[0])]
    if (part == TEST).any():  # The user's split shows which identifier they meant to keep apart.
        return next((name for name in doubtful if not shared_with_training(identifiers[name], part).any()), None)
    if doubtful:
        raise ReplayBenchError(
            f"{origin}: rows share their {' and their '.join(map(repr, doubtful[:4]))}, and it is unclear which "
            f"rows must stay on one side of the test split; say so with --set group_column={doubtful[0]!r}, "
            f"or with group_column={ONLY_COPIES} if only exact copies must"
        )
    return None


def shared_with_training(codes: np.ndarray, part: np.ndarray) -> np.ndarray:
    """For each row, whether it is held out although a training row has the same code."""
    return (part != TRAIN) & (codes >= 0) & np.isin(codes, codes[part == TRAIN])


def _links_rows(codes: np.ndarray, part: np.ndarray, labels: list[np.ndarray]) -> bool:
    """False for ids that start again in each part, and for those that only number the classes or the tasks."""
    repeats = any(_count(codes[part == which]) < np.sum(codes[part == which] >= 0) for which in np.unique(part))
    return repeats and not any(_decides(label, codes) for label in labels)


def _gives_away(codes: np.ndarray, label: np.ndarray) -> bool:
    return _count(label) > 1 and _decides(codes, label)


def _count(codes: np.ndarray) -> int:
    return len(np.unique(codes[codes >= 0]))


def _decides(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether rows that agree in `first` also agree in `second`."""
    known = (first >= 0) & (second >= 0)
    pairs = first[known].astype(np.int64) * (int(second.max()) + 1) + second[known]
    return _count(pairs) == _count(first[known])
