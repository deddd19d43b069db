"""Loading a user's function from `my_file.py:name`."""

import importlib
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from replaybench.errors import ReplayBenchError, one_line, unknown_name
from replaybench.methods.base import Part
from replaybench.randomness import Streams
from replaybench.running.user_code import from_callable
from replaybench.running.user_modules import users_path
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.selection.strategies import SUFFIXES
from replaybench.training.run import UserFunction


def is_reference(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


def from_reference(reference: str) -> UserFunction:
    file, _, name = reference.rpartition(":")
    if ".py:" in file:
        raise unknown_name(f"suffix of {file}", name, SUFFIXES)
    if not file.endswith(".py"):
        raise ReplayBenchError(f"{reference} should be a file and a function in it, as in my_file.py:my_function")
    path, before = Path(file).expanduser(), set(sys.modules)

    def new_modules() -> dict[str, Path]:
        return {key: source for key in sorted(sys.modules.keys() - before) if (source := users_path(sys.modules[key]))}

    try:
        module = _run_file(path)
        function: Any = getattr(module, name, None)
        if not (callable(function) or isinstance(function, Part)):
            known = [key for key, value in vars(module).items() if isinstance(value, FunctionType | Part)]
            if not known:
                raise ReplayBenchError(f"{path} has no function {name}")
            raise unknown_name(f"function in {path.name}", name, known)
        return from_callable(function, [path, *filter(Path.is_file, new_modules().values())])
    finally:
        # Forgotten, so that an edited neighbour is read again the next time.
        for key in new_modules():
            del sys.modules[key]


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ReplayBenchError(f"cannot read {path}: {error.strerror}") from error
    module, folder = ModuleType(f"replaybench_user_{path.stem}"), str(path.resolve().parent)
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    # Python's bytecode cache misses an edit of the same length within a second.
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        importlib.invalidate_caches()
        with kept_random_state():  # A layer that the file makes must be the same each time, as must the run's id.
            seed_global_generators(Streams(0).at("user's file"))
            exec(compile(source, module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ReplayBenchError(f"{path} failed to load: {one_line(error)}") from error
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = wrote_bytecode
    return module
