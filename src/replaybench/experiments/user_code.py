"""Users' functions: loading them from files, telling when they change, and sending them to workers."""

import hashlib
import importlib.util
import inspect
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from replaybench.errors import ReplayBenchError, one_line, unknown_name


@dataclass(frozen=True)
class UserFunction:
    """Pickled by value, so a worker needs neither the file nor a shared disk, and each run gets a fresh copy."""

    pickled: bytes
    checksum: str

    def load(self) -> Callable[..., Any]:
        return pickle.loads(self.pickled)


def is_reference(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def from_reference(reference: str) -> UserFunction:
    """From `my_file.py:name`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise ReplayBenchError(f"{reference}: name the function too, as in my_file.py:my_function")
    path, before = Path(file).expanduser(), set(sys.modules)
    try:
        module = _run_file(path)
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if isinstance(value, FunctionType)]
            raise unknown_name(f"function in {path.name}", name, known)
        neighbours = [_file_of(sys.modules[key]) for key in sorted(sys.modules.keys() - before)]
        return from_callable(function, [path, *(file for file in neighbours if file and not is_installed(file))])
    finally:
        # Forgotten, so that an edited neighbour is read again the next time.
        for key in sys.modules.keys() - before:
            if _is_users(sys.modules[key]):
                del sys.modules[key]


def from_callable(function: Callable[..., Any], files: list[Path] | None = None) -> UserFunction:
    try:
        digest, describer = hashlib.sha256(), _Describer(description := io.BytesIO())
        describer.dump(function)
        digest.update(description.getvalue())
        for file in files or []:
            digest.update(file.read_bytes())
        modules = [sys.modules[name] for name in describer.modules if name in sys.modules and name != "__main__"]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return UserFunction(cloudpickle.dumps(function), digest.hexdigest())
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        name = getattr(function, "__name__", function)
        raise ReplayBenchError(f"{name} uses something that cannot be copied to a run: {one_line(error)}") from error


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    module = ModuleType(f"replaybench_user_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    # Python's bytecode cache misses an edit of the same length within a second.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        importlib.invalidate_caches()
        exec(compile(source, module.__file__, "exec"), vars(module))
    except Exception as error:
        raise ReplayBenchError(f"{path} failed to load: {one_line(error)}") from error
    finally:
        sys.path.remove(str(path.resolve().parent))
        sys.dont_write_bytecode = wrote_bytecode
    return module


class _Describer(cloudpickle.Pickler):
    """Writes what a function does and refers to. Unlike a real pickle, the bytes are the same in every process."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(raw).hexdigest()}"
        return ascii(value) if type(value) is str else None  # Whether equal strings are one object is an accident.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _described, (), (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        if isinstance(value, ModuleType | FunctionType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if home not in sys.modules or _is_users(sys.modules[home]):
                self.modules.add(home)
                return _described, (), _contents(value)
        return super().reducer_override(value)


def _described() -> None:
    """Stands for a constructor in a description, which is never loaded."""


def _contents(value: Any) -> Any:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
    is_module = isinstance(value, ModuleType)
    members = {
        name: member
        for name, member in vars(value).items()
        if not name.startswith(("__", "_abc_")) or (not is_module and inspect.isfunction(member))
    }
    return members, () if is_module else value.__bases__


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _file_of(module: ModuleType) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if isinstance(file, str) and file.endswith(".py") and Path(file).is_absolute() else None


def _is_users(module: ModuleType) -> bool:
    file = _file_of(module)
    return getattr(module, "__name__", "") == "__main__" or (file is not None and not is_installed(file))


@cache
def is_installed(file: Path) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(file.is_relative_to(folder) for folder in (*libraries, Path(__file__).parents[1])) or any(
        part in ("site-packages", "dist-packages") for part in file.parts
    )
