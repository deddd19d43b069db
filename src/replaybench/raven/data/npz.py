"""One problem as one npz file, in the published format."""

import io
from functools import partial
from pathlib import Path

import numpy as np

from replaybench.data.formats.array_files import read_npz
from replaybench.errors import ReplayBenchError
from replaybench.raven.data.configurations import CANDIDATES, PANEL_SIDE, PANELS
from replaybench.raven.data.problems import Problem
from replaybench.raven.data.rules import CONSTANT, NAMES

Arrays = dict[str, np.ndarray | None]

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


def read_problem(path: Path, least_side: int = 1) -> tuple[np.ndarray, int]:
    """The 16 panels and the target."""
    arrays = read_npz(path, wanted=("image", "target").__contains__, check=partial(_check_header, path))
    image = required(path, arrays, "image")
    if (side := image.shape[-1]) < least_side:
        raise ReplayBenchError(f"{path}: panels of {side}x{side} cannot be read at {least_side}; lower --image-size")
    return image, target_in(path, arrays)


def required(path: Path, arrays: Arrays, *names: str) -> np.ndarray:
    """The first of these arrays that the file has."""
    for name in names:
        if (found := arrays.get(name)) is not None:
            return found
    raise ReplayBenchError(f"{path}: no array named {' or '.join(map(repr, names))}")


def target_in(path: Path, arrays: Arrays) -> int:
    target = required(path, arrays, "target")
    if not 0 <= target < CANDIDATES:
        raise ReplayBenchError(f"{path}: target is {target}, expected 0 to {CANDIDATES - 1}")
    return int(target)


def check_form(
    path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype, expected: tuple[int, ...], kinds: str = "iu"
) -> None:
    if shape != expected:
        raise ReplayBenchError(f"{path}: {key} has shape {shape}, expected {expected}")
    if dtype.kind not in kinds:
        raise ReplayBenchError(f"{path}: {key} has dtype {dtype}, expected whole numbers")


def _check_header(path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    side = min((PANEL_SIDE, *shape[1:2]))
    check_form(path, key, shape, dtype, (PANELS, side, side) if key == "image" else ())
    if key == "image" and dtype != np.uint8:
        raise ReplayBenchError(f"{path}: image has dtype {dtype}, expected uint8")
