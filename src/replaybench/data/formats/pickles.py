"""Pickles of plain containers and NumPy arrays. Nothing that a pickle names is imported or called."""

import io
import math
import pickle
import pickletools
from typing import Any

import numpy as np

from replaybench.data.formats.opening import blaming, refuse_impostor
from replaybench.errors import ReplayBenchError


class _Dtype:
    """Stands in for numpy.dtype, whose own __setstate__ would let a pickle pass bytes off as object pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise ValueError(f"arrays of type {self.dtype} are not allowed")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for numpy.ndarray, so that a shape without data behind it allocates nothing."""

    def __init__(self, *_: object) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, content = state[-4:]
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if isinstance(content, str):  # Python 2 wrote bytes as text.
        content = content.encode("latin1")
    if math.prod(shape) * dtype.dtype.itemsize != len(content):
        raise ValueError(f"an array of shape {shape} comes with {len(content)} bytes")
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _stand_in(module: str, name: str) -> object:
    # Fresh functions each time: a pickle can set attributes on whatever it is handed.
    return {
        ("numpy", "dtype"): lambda *arguments: _Dtype(*arguments),
        ("numpy", "ndarray"): lambda *_: _Array(),
        ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
        ("numpy.core.multiarray", "scalar"): lambda dtype, content: _from_buffer(content, dtype, (), "C").item(),
        ("numpy.core.numeric", "_frombuffer"): lambda *arguments: _from_buffer(*arguments),
        ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    }.get((module.replace("numpy._core", "numpy.core"), name))


class _ArrayUnpickler(pickle.Unpickler):
    origin: object

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := _stand_in(module, name):
            return stand_in
        raise ReplayBenchError(
            f"{self.origin}: the pickle asks for {module + '.' + name!r}; only NumPy arrays are allowed"
        )


def read_pickled_dict(content: bytes, origin: object) -> dict[str, Any]:
    refuse_impostor(origin, content)
    with blaming(origin, "a pickle of NumPy arrays"):
        _check_declared_sizes(content)
        unpickler = _ArrayUnpickler(io.BytesIO(content), encoding="latin1")
        unpickler.origin = origin
        found = unpickler.load()
        return {as_text(key): value.array if isinstance(value, _Array) else value for key, value in found.items()}


def as_text(key: object) -> str:
    return key.decode("latin1") if isinstance(key, bytes) else str(key)


def _check_declared_sizes(content: bytes) -> None:
    """The unpickler allocates what lengths and memo numbers declare; pickletools checks lengths against the content."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and isinstance(argument, int) and argument > len(content):
            raise ValueError(f"{opcode.name} {argument} exceeds the file's size")
