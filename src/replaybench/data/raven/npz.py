"""One problem as one npz file, in the published format."""

import io
from functools import partial
from pathlib import Path

import numpy as np

from replaybench.data.formats.npz import read_npz
from replaybench.data.raven.configurations import CANDIDATES, PANEL_SIDE, PANELS
from replaybench.data.raven.problems import Problem
from replaybench.data.raven.rules import CONSTANT, NAMES
from replaybench.errors import ReplayBenchError

_EXPECTED: dict[str, tuple[tuple[int, ...], type]] = {
    "image": ((PANELS, PANEL_SIDE, PANEL_SIDE), np.uint8),
    "target": ((), np.integer),
}
_RULE_COLUMNS = (*NAMES, "Number", "Position", "Type", "Size", "Color")
_STRUCTURE_FLAGS = (
    *("Singleton", "Left_Right", "Up_Down", "Out_In", "Left", "Right", "Up", "Down", "Out", "In", "Grid"),
    *("Center_Single", "Distribute_Four", "Distribute_Nine", "Left_Center_Single", "Right_Center_Single"),
    *("Up_Center_Single", "Down_Center_Single", "Out_Center_Single", "In_Center_Single", "In_Distribute_Four"),
)


def encode_problem(problem: Problem, image: np.ndarray) -> bytes:
    rules = np.zeros((8, len(_RULE_COLUMNS)), np.uint8)
    for row, rule in zip(rules, problem.rules, strict=False):
        also = ("Number",) if (rule.name, rule.attribute) == (CONSTANT, "Position") else ()
        row[:] = [column in (rule.name, rule.attribute, *also) for column in _RULE_COLUMNS]
    nodes = ["Scene", problem.configuration.structure]
    for component in problem.configuration.components:
        nodes += [component.name, component.layout_name, "/", "/"]
    content = io.BytesIO()
    np.savez_compressed(
        content,
        image=image,
        target=np.int64(problem.target),
        predict=np.int64(problem.target),
        meta_matrix=rules,
        meta_target=rules.max(axis=0),
        structure=np.array([*nodes, "/", "/"], "S"),
        meta_structure=np.array([flag in nodes for flag in _STRUCTURE_FLAGS], np.uint8),
    )
    return content.getvalue()


def read_problem(path: Path) -> tuple[np.ndarray, int]:
    """The 16 full-size panels and the target."""
    arrays = read_npz(path, wanted=_EXPECTED.__contains__, check=partial(_check_header, path))
    image, target = arrays.get("image"), arrays.get("target")
    if image is None or target is None:
        raise ReplayBenchError(f"{path}: no array named {'image' if image is None else 'target'!r}")
    if not 0 <= target < CANDIDATES:
        raise ReplayBenchError(f"{path}: target is {target}, expected 0 to {CANDIDATES - 1}")
    return image, int(target)


def _check_header(path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    expected_shape, kind = _EXPECTED[key]
    if shape != expected_shape:
        raise ReplayBenchError(f"{path}: {key} has shape {shape}, expected {expected_shape}")
    if dtype.kind not in "iu" or not np.issubdtype(dtype, kind):
        raise ReplayBenchError(f"{path}: {key} has dtype {dtype}, expected {kind.__name__}")
