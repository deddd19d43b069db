"""Which array of a user's npz files is what."""

import re
from pathlib import Path

import numpy as np

from replaybench.data.dataset import TRAIN, ReadOptions
from replaybench.data.entities import (
    name_in_words,
    names_entity,
)
from replaybench.data.formats.array_files import read_npz
from replaybench.data.parts import PART_WORDS, PartFiles, part_in_name
from replaybench.data.reading import Reading
from replaybench.data.user.arrays import Arrays, read_arrays
from replaybench.data.user.fields import IDENTIFIER, may_group
from replaybench.data.user.labels import as_texts
from replaybench.errors import ReplayBenchError

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "features", "embeddings", "inputs", "arr_0"), "x"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "arr_1"), "label"),
    **dict.fromkeys(("class_names", "label_names", "target_names"), "names"),
    **{role: role for role in ("task", "split", "level")},
}


def read_npz_files(origin: Path, files: PartFiles, options: ReadOptions) -> Reading:
    parts: dict[int | None, Arrays] = {}
    unused, names = [], []

    def role_of(key: str) -> str:
        name = "_".join(word for word in re.split(r"[_\W]", name_in_words(key)) if word not in PART_WORDS)
        if role := _ROLES.get(name):
            return role
        # Other identifiers, such as `image_id`, are not read. They are often pickled, which would get the file refused.
        is_wanted = may_group(name, options) and (options.group_column or names_entity(name))
        return IDENTIFIER + name if is_wanted else ""

    for path, file_part in files.items():
        arrays = read_npz(path, role_of)
        if "arr_2" in arrays:
            raise ReplayBenchError(f"{path}: has over two unnamed arrays; name them, as in savez(x_train=..., ...)")
        for key, array in arrays.items():
            part = file_part if part_in_name(key) is None else part_in_name(key)
            if array is None:
                unused.append(key)
            elif role_of(key) == "names":
                names = as_texts(array, f"{path}: array {key!r}")
            elif parts.setdefault(part, {}).setdefault(role_of(key), array) is not array:
                raise ReplayBenchError(f"{path}: {key!r} and another array could each be the {role_of(key)}; keep one")
        if options.group_column is None:
            unused += _drop_misfit_identifiers(parts)
        if not parts or any(not {"x", "label"} <= set(part) for part in parts.values()):
            raise ReplayBenchError(
                f"{path}: needs arrays x and y, or x_train, y_train, x_test and y_test; it has {list(arrays)[:8]}"
            )
    if None in parts and len(parts) > 1:
        if TRAIN in parts:
            raise ReplayBenchError(f"{origin}: has both x and x_train; keep one")
        parts[TRAIN] = parts.pop(None)
    reading = read_arrays(origin, parts, options, names)
    if unused:
        reading.notes.append(f"these arrays are not used: {', '.join(unused)}")
    return reading


def _drop_misfit_identifiers(parts: dict[int | None, Arrays]) -> list[str]:
    """Drops identifiers that lack a value for each sample, such as a `subjects` array that lists each subject once."""
    with_samples = [arrays for arrays in parts.values() if "x" in arrays]
    roles = dict.fromkeys(role for arrays in parts.values() for role in arrays if role.startswith(IDENTIFIER))
    misfits = [
        role
        for role in roles
        if not all(role in arrays and arrays[role].size == len(np.atleast_1d(arrays["x"])) for arrays in with_samples)
    ]
    for part, arrays in list(parts.items()):
        parts[part] = {role: values for role, values in arrays.items() if role not in misfits}
        if not parts[part]:
            del parts[part]
    return [role.removeprefix(IDENTIFIER) for role in misfits]
