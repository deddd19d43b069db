"""A user's function as a value: a copy that can be sent to a worker, and a checksum of all that it refers to."""

import dis
import hashlib
import importlib.util
import inspect
import io
import marshal
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from replaybench.errors import ReplayBenchError, one_line
from replaybench.files import is_installed
from replaybench.training.run import UserFunction

_CachedFunction = type(cache(len))
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def from_callable(function: Any, files: Sequence[Path] = ()) -> UserFunction:
    """`files` are sources that count towards the checksum too."""
    found = _Found()
    try:
        description = _description(function, found) + b"".join(file.read_bytes() for file in files)
        modules = [sys.modules[name] for name in found.modules if name in sys.modules and name != "__main__"]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Copier(copy := io.BytesIO()).dump(function)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    except Exception as error:  # Pickling calls the objects' own code, which may raise anything.
        name = getattr(function, "__name__", type(function).__name__)
        raise ReplayBenchError(f"{name} uses something that cannot be copied to a run: {one_line(error)}") from error
    return UserFunction(copy.getvalue(), hashlib.sha256(description).hexdigest(), tuple(sorted(found.files)))


class _Copier(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # Cloudpickle may drop the file's name, which an error message needs.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            # Cloudpickle does not take these for modules. One is torch.backends.cudnn. Another is torch.classes, which
            # it brings in for any function that mentions torch and an attribute called `classes`.
            return import_module, (value.__name__,)
        if isinstance(value, _CachedFunction) and is_users(value.__module__):
            # Pickle would store only its name, which a worker could not look up.
            return _cached_again, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            # Without its tracking id. Loading would otherwise give the user's live class the copy's methods, which
            # no longer see the user's globals.
            build, (*arguments, _, extra), *rest = reduced
            return build, (*arguments, None, extra), *rest
        return reduced


def _cached_again(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


@dataclass
class _Found:
    """The names of the user's modules and of the files that a description met."""

    modules: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)


def _names_a_data_file(text: str) -> bool:
    # Unlike Path.is_file, this takes any text, however long.
    return not text.endswith(".py") and os.path.isfile(text)  # noqa: PTH113


def _description(value: Any, found: _Found) -> bytes:
    _Describer(description := io.BytesIO(), found).dump(value)
    return description.getvalue()


class _Describer(_Copier):
    """Writes what a function does and refers to. Unlike a real pickle, the bytes are the same in every process."""

    def __init__(self, file: io.BytesIO, found: _Found) -> None:
        super().__init__(file)
        self.found = found

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, set | frozenset):
            parts = (item if isinstance(item, str | int) else _description(item, self.found) for item in value)
            return repr(sorted(map(repr, parts)))
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            frozen = " frozen" * (isinstance(value, torch.nn.Parameter) and not value.requires_grad)
            return f"{value.dtype} {tuple(value.shape)} {hashlib.sha256(raw.data).hexdigest()}{frozen}"
        if isinstance(value, str | PurePath) and _names_a_data_file(text := str(value)):
            self.found.files.add(text)
        # Pickle's output depends on whether equal strings are one object, which differs between processes.
        return ascii(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags & _STARRED, value.co_varnames
            return _described, (), (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, signature)
        if isinstance(value, ModuleType | FunctionType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if is_users(home):
                self.found.modules.add(home)
                return _described, (), _contents(value)
        return super().reducer_override(value)


def _described() -> None:
    """Stands for a constructor in a description, which is never loaded."""


def _contents(value: Any) -> Any:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        names = [name for code in _nested(value.__code__) for name in code.co_names]
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        more = filter(None, [vars(value), list(_imported_within(value))])
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, *more
    is_module = isinstance(value, ModuleType)
    members = {
        name: member
        for name, member in vars(value).items()
        if not name.startswith(("__", "_abc_")) or (not is_module and inspect.isroutine(member))
    }
    return members, () if is_module else value.__bases__


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for value in code.co_consts if isinstance(value, CodeType) for inner in _nested(value))]


def _imported_within(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that import statements in the function's body would give it."""
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (level.argval or would_be_users(step.argval.partition(".")[0])):
                yield __import__(step.argval, function.__globals__, None, members.argval, level.argval)


def would_be_users(package: str) -> bool:
    """Decided without importing the package, since a library may be slow to load or be missing on purpose."""
    if package in sys.modules:
        return is_users(package)
    spec = importlib.util.find_spec(package)
    return (
        spec is not None
        and _if_users(spec.origin or next(iter(spec.submodule_search_locations or ()), None)) is not None
    )


def is_users(module_name: str) -> bool:
    return module_name == "__main__" or module_name not in sys.modules or bool(users_path(sys.modules[module_name]))


def users_path(module: object) -> Path | None:
    """The source of a module that is not installed. For a package without `__init__.py`, its folder."""
    members = vars(module) if isinstance(module, ModuleType) else {}
    return _if_users(members.get("__file__") or next(iter(members.get("__path__") or ()), None))


def _if_users(location: object) -> Path | None:
    if not isinstance(location, str) or not (path := Path(location)).is_absolute() or is_installed(path):
        return None
    return path if path.suffix == ".py" or path.is_dir() else None
