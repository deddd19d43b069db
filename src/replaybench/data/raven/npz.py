"""One problem as one npz file, in the published format."""

import io
import math
import tokenize
import zipfile
import zlib
from lzma import LZMAError
from pathlib import Path

import numpy as np

from replaybench.data.raven.configurations import CANDIDATES, PANEL_SIDE, PANELS
from replaybench.data.raven.problems import Problem
from replaybench.data.raven.rules import CONSTANT, NAMES
from replaybench.errors import ReplayBenchError, one_line

_IMAGE_SHAPE = (PANELS, PANEL_SIDE, PANEL_SIDE)
_HEADER_BYTES = 4096
_RULE_COLUMNS = (*NAMES, "Number", "Position", "Type", "Size", "Color")
_STRUCTURE_FLAGS = (
    *("Singleton", "Left_Right", "Up_Down", "Out_In", "Left", "Right", "Up", "Down", "Out", "In", "Grid"),
    *("Center_Single", "Distribute_Four", "Distribute_Nine", "Left_Center_Single", "Right_Center_Single"),
    *("Up_Center_Single", "Down_Center_Single", "Out_Center_Single", "In_Center_Single", "In_Distribute_Four"),
)
# What zipfile and NumPy's header parser raise on damaged bytes.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, LZMAError, tokenize.TokenError),
    *(OSError, EOFError, ValueError, RuntimeError, SyntaxError, TypeError, OverflowError),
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
    try:
        with path.open("rb") as file:
            _check_start(file.read(256))
            with zipfile.ZipFile(file) as archive:
                image = _read_array(archive, "image", _IMAGE_SHAPE, np.uint8)
                target = int(_read_array(archive, "target", (), np.integer))
    except ReplayBenchError as error:
        raise ReplayBenchError(f"{path}: {error}") from error
    except _DAMAGE as error:
        raise ReplayBenchError(f"{path}: damaged or unreadable npz file ({one_line(error)})") from error
    if not 0 <= target < CANDIDATES:
        raise ReplayBenchError(f"{path}: target is {target}, expected 0 to {CANDIDATES - 1}")
    return image, target


def _check_start(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ReplayBenchError("a Git LFS pointer, not the data; run 'git lfs pull'")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ReplayBenchError("an HTML page, not the data; download it again")


def _read_array(archive: zipfile.ZipFile, key: str, shape: tuple[int, ...], kind: type) -> np.ndarray:
    """Unlike `np.load`, this never allocates what a header claims, and never unpickles."""
    if f"{key}.npy" not in archive.namelist():
        raise ReplayBenchError(f"no array named {key!r}")
    count = math.prod(shape)
    with archive.open(f"{key}.npy") as member:
        # Asking for more than a good member holds reaches its end, where zipfile verifies the checksum.
        content = io.BytesIO(member.read(_HEADER_BYTES + 8 * count))
    old = np.lib.format.read_magic(content) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    found_shape, fortran_order, dtype = read_header(content)
    if found_shape != shape:
        raise ReplayBenchError(f"{key} has shape {found_shape}, expected {shape}")
    if dtype.kind not in "iu" or not np.issubdtype(dtype, kind):
        raise ReplayBenchError(f"{key} has dtype {dtype}, expected {kind.__name__}")
    data = content.read()
    if len(data) != count * dtype.itemsize:
        raise ReplayBenchError(f"damaged npz file ({key} does not have the length that its header declares)")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")
