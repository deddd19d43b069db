"""Files of arrays: NumPy's npz and MNIST's IDX. Each header is checked before its array is allocated."""

import math
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from replaybench.data.formats.opening import open_data
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.errors import ReplayBenchError

# Given an array's name, shape and dtype; it raises to refuse the array unread.
HeaderCheck = Callable[[str, tuple[int, ...], np.dtype], None]


def read_npz(
    path: Path, wanted: Callable[[str], object], check: HeaderCheck = lambda *_: None
) -> dict[str, np.ndarray | None]:
    """Every array's name, with its content if the name is wanted."""
    arrays: dict[str, np.ndarray | None] = {}
    with open_data(path, "an npz file") as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            arrays[name] = None
            if wanted(name):
                with archive.open(member) as content:
                    arrays[name] = _read_array(content, path, name, check)
    return arrays


def _read_array(stream: IO[bytes], path: Path, name: str, check: HeaderCheck) -> np.ndarray:
    origin = f"{path}: array {name!r}"
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    check(name, shape, dtype)
    if dtype.hasobject:
        raise ReplayBenchError(f"{origin} holds pickled objects; save it as numbers, or text with .astype(str)")
    size = math.prod(shape) * dtype.itemsize
    check_bytes(origin, size, MAX_ARRAY_BYTES)
    content = _read_at_most(stream, size + 1)
    if len(content) != size:
        raise ReplayBenchError(f"{origin} is corrupt; its content does not match its declared shape {shape}")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    expected = f"an IDX file of {'labels' if dimensions == 1 else 'images'}"
    with open_data(path, expected) as stream:
        if stream.read(4) != bytes([0, 0, 8, dimensions]):
            raise ReplayBenchError(f"{path}: is not {expected}")
        shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
        size = math.prod(shape)
        check_bytes(path, size, MAX_ARRAY_BYTES)
        content = _read_at_most(stream, size + 1)
        if len(content) != size or not size:
            found = "more" if len(content) > size else f"{len(content):,}"
            raise ReplayBenchError(f"{path}: corrupt; its header declares {size:,} bytes of data, and it has {found}")
        return np.frombuffer(content, np.uint8).reshape(shape)


def _read_at_most(stream: IO[bytes], count: int) -> bytearray:
    """Memory grows with the bytes that are really there, not with a count that a header declared."""
    content = bytearray()
    while len(content) < count and (chunk := stream.read(min(count - len(content), 1 << 24))):
        content += chunk
    return content
