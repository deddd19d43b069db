"""MNIST's IDX format."""

import math
import struct
from pathlib import Path

import numpy as np

from replaybench.data.formats.opening import open_data, read_at_most
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.errors import ReplayBenchError


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    expected = f"an IDX file of {'labels' if dimensions == 1 else 'images'}"
    with open_data(path, expected) as stream:
        if stream.read(4) != bytes([0, 0, 8, dimensions]):
            raise ReplayBenchError(f"{path}: is not {expected}")
        shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
        size = math.prod(shape)
        check_bytes(path, size, MAX_ARRAY_BYTES)
        content = read_at_most(stream, size + 1)
        if len(content) != size or not size:
            found = "more" if len(content) > size else f"{len(content):,}"
            raise ReplayBenchError(f"{path}: corrupt; its header declares {size:,} bytes of data, and it has {found}")
        return np.frombuffer(content, np.uint8).reshape(shape)
