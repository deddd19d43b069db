"""Pickles of plain containers and NumPy arrays. Nothing that a pickle names is imported or called."""

import io
import math
import pickle
import pickletools
from typing import IO, Any

import numpy as np

from replaybench.data.formats.opening import blaming
from replaybench.data.limits import MAX_ARRAY_BYTES, check_bytes
from replaybench.errors import ReplayBenchError

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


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


def read_pickled_dict(stream: IO[bytes], origin: object) -> dict[str, Any]:
    with blaming(origin, "a pickle of NumPy arrays"):
        _check_declared_sizes(stream, origin)
        stream.seek(0)
        unpickler = _ArrayUnpickler(stream, encoding="latin1")
        unpickler.origin = origin
        return _plain(unpickler.load(), levels=2)


def _plain(found: dict, levels: int) -> dict[str, Any]:
    """The dict with text keys, and with real arrays in place of their stand-ins."""
    plain = {}
    for key, value in found.items():
        if isinstance(value, _Array):
            value = value.array
        elif isinstance(value, dict) and levels > 1:
            value = _plain(value, levels - 1)
        plain[key.decode("latin1") if isinstance(key, bytes) else str(key)] = value
    return plain


def _check_declared_sizes(stream: IO[bytes], origin: object) -> None:
    """The unpickler allocates whatever size a pickle declares, so each is first compared with the file's size."""
    size = stream.seek(0, io.SEEK_END)
    check_bytes(origin, size, MAX_ARRAY_BYTES)
    stream.seek(0)
    while (code := stream.read(1)) != pickle.STOP:
        if code not in _OPCODES:
            raise ValueError(f"unknown opcode {code!r}" if code else "it ends too early")
        opcode = _OPCODES[code]
        if opcode.arg is None:
            continue
        if opcode.arg.n in _LENGTH_BYTES:
            declared = int.from_bytes(stream.read(_LENGTH_BYTES[opcode.arg.n]), "little")
            stream.seek(min(declared, size), io.SEEK_CUR)
        else:
            argument = opcode.arg.reader(stream)
            declared = argument if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") else 0
        if declared > size:
            raise ValueError(f"it declares a size of {declared:,}, and has {size:,} bytes")
