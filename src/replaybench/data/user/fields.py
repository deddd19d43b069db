"""Which field of a Python data set's items is what, and the names that a Hugging Face data set gives its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from replaybench.data.dataset import ReadOptions
from replaybench.data.entities import NO_GROUPS, ONLY_COPIES, WHOLE_NAMES, name_in_words, names_entity, names_id
from replaybench.errors import ReplayBenchError, unknown_name

IDENTIFIER = "identifier "  # The role of a field or array that may group the samples is this, and then its name.
_LABEL_NAMES = (("label", "labels", "class", "target", "targets", "fine_label"), ("y", "category"))
_SAMPLE_NAMES = (
    ("x", "image", "images", "img", "pixel_values", "features", "embedding", "embeddings", "input", "inputs", "data"),
    ("text", "texts", "sentence"),
)
_ID_ENDINGS = ("id", "idx", "index", "path", "file", "filename")


@dataclass(frozen=True)
class Fields:
    sample: tuple[Any, ...]  # Several texts are joined.
    roles: dict[str, Any]  # The keys of the label and, if present, of task, split, level and identifiers.
    unused: tuple[Any, ...] = ()

    def describe(self) -> list[str]:
        chosen = [f"sample from {' and '.join(map(repr, self.sample))}"]
        chosen += [f"{role} from {key!r}" for role, key in self.roles.items() if not role.startswith(IDENTIFIER)]
        unused = [f"these fields are not used: {', '.join(map(repr, self.unused[:8]))}"] if self.unused else []
        return [", ".join(chosen), *unused]


def find_fields(item: Mapping[Any, Any], options: ReadOptions, origin: str) -> Fields:
    """Gives each field of a data set its role, by looking at one item."""
    labels = _label_keys(item, options)
    group = None if options.group_column in (NO_GROUPS, ONLY_COPIES) else options.group_column
    for key in (*labels, options.task_column, group, *(options.text_column or ())):
        if key is not None and key not in item:
            raise unknown_name(f"field of {origin}", key, list(map(str, item)))
    if len(labels) != 1:
        raise ReplayBenchError(f"{origin}: {_doubt(item, labels, 'label')}; choose one with label_column=NAME")
    roles = {role: role for role in ("task", "split", "level") if role in item and role != labels[0]}
    roles = {"label": labels[0]} | roles | ({"task": options.task_column} if options.task_column else {})
    spare = [key for key in item if key not in roles.values()]
    sample = options.text_column or _sample_key({key: item[key] for key in spare if key != group}, origin)
    for key in spare:
        if key not in sample and _is_one_value(item[key]) and may_group(str(key), options):
            roles[f"{IDENTIFIER}{key}"] = key
    if labels[0] in sample:
        raise ReplayBenchError(f"{origin}: {labels[0]!r} is the label, so it cannot be part of the text")
    return Fields(tuple(sample), roles, tuple(key for key in spare if key not in (*sample, group)))


def may_group(name: str, options: ReadOptions) -> bool:
    """Whether a field or an array of this name may tell which samples belong together."""
    if options.group_column is not None:
        return name_in_words(name) == name_in_words(options.group_column)
    return names_entity(name) or names_id(name) or name_in_words(name) in WHOLE_NAMES


def _is_one_value(value: Any) -> bool:
    return isinstance(value, str | int | None) or getattr(value, "ndim", None) == 0


def _label_keys(item: Mapping[Any, Any], options: ReadOptions) -> list[Any]:
    return [options.label_column] if options.label_column else _called(item, _LABEL_NAMES)


def _called(item: Mapping[Any, Any], ranks: tuple[tuple[str, ...], ...]) -> list[Any]:
    return next(filter(None, ([key for key in item if str(key).lower() in names] for names in ranks)), [])


def _sample_key(spare: dict[Any, Any], origin: str) -> list[Any]:
    keys = (
        [key for key, value in spare.items() if isinstance(value, Image.Image)]
        or _called(spare, _SAMPLE_NAMES)
        or [key for key in spare if str(key).lower().rpartition("_")[2] not in _ID_ENDINGS]
    )
    if len(keys) != 1:
        remedy = "call it x, or say what the others are with text_column or task_column"
        raise ReplayBenchError(f"{origin}: {_doubt(spare, keys, 'sample')}; {remedy}")
    return keys


def _doubt(item: Mapping[Any, Any], keys: list[Any], role: str) -> str:
    if keys:
        return f"the fields {', '.join(map(repr, keys[:8]))} could each be the {role}"
    return f"has no field for the {role} among {list(item)[:8]}"


def stated_names(data: Any, key: Any) -> list[str]:
    """The names of a ClassLabel, or of a list of them."""
    features = getattr(data, "features", None)
    feature = features.get(key) if isinstance(features, Mapping) else None
    return list(map(str, getattr(getattr(feature, "feature", feature), "names", None) or ()))
