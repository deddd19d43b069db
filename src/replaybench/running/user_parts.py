"""Loading a user's part from `my_file.py:name`, and giving it the settings that are its keywords."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from replaybench.errors import ReplayBenchError, one_line, unknown_name
from replaybench.methods.base import Part
from replaybench.methods.table import keywords_of
from replaybench.randomness import Streams
from replaybench.running.user_code import from_callable, users_path
from replaybench.selection.isolation import kept_random_state, seed_global_generators
from replaybench.selection.strategies import SUFFIXES
from replaybench.spec import READ_BY_PARTS, Spec
from replaybench.training.run import UserFunction

# The arguments that a run itself gives to each kind of function.
_POSITIONAL = {"select": 3, "keep": 3, "model": 2, "loss": 1, "method": 1}
# Names that cannot be keywords: the settings that the run itself uses, and two columns of a flat record.
_TAKEN = (Spec.model_fields.keys() - READ_BY_PARTS) | {"id", "status"}
_PLAIN = (bool, int, float, str)
# The types that a keyword takes, by the type of its default. A default of 1 may stand for any number.
_KINDS_LIKE: dict[type, list[Any]] = {bool: [bool], int: [int, float], float: [float], str: [str]}
_FROM_TEXT: Any = Annotated[int | float | bool | str, Field(union_mode="left_to_right")]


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
        # The modules that the file imported are forgotten, so that an edit to one is seen the next time.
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


def with_keywords(function: UserFunction, setting: str, settings: Mapping[str, Any]) -> UserFunction:
    """The function with those of the settings that are its keywords, and the defaults of the others."""
    parameters = _parameters_of(function.load(), setting)
    defaults = {name: each.default for name, each in parameters.items() if isinstance(each.default, _PLAIN)}
    given = {
        name: _converted(settings[name], parameters[name]) for name in parameters if settings.get(name) is not None
    }
    changed = {name: value for name, value in given.items() if name not in defaults or value != defaults[name]}
    return replace(function, keywords=changed, defaults=defaults, keyword_names=frozenset(parameters))


def built_in_keywords(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each hyperparameter of a built-in method, as the settings give it or else at its default."""
    return {
        name: parameter.default if settings.get(name) is None else _converted(settings[name], parameter)
        for name, parameter in keywords_of(method).items()
    }


def _parameters_of(part: Any, setting: str) -> dict[str, inspect.Parameter]:
    """The keywords of a function, or of a class's constructor. An object has been made already, so it has none."""
    if not isinstance(part, type | FunctionType):
        return {}
    parameters = list(inspect.signature(part).parameters.values())[
        0 if isinstance(part, type) else _POSITIONAL[setting] :
    ]
    by_name = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return {each.name: each for each in by_name if each.name not in _TAKEN}


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    """The command line gives text. Its type follows from the keyword's default, or else from how it looks."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, _PLAIN):
        raise ReplayBenchError(f"{parameter.name} should be a number, a text, true or false, not {value!r:.60}")
    kinds = _KINDS_LIKE.get(type(parameter.default))
    if kinds is None and not isinstance(value, str):
        return value
    for kind in kinds or [_FROM_TEXT]:
        with suppress(ValidationError):
            return TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(value)
    raise ReplayBenchError(f"{parameter.name} should be like its default, {parameter.default!r}, not {value!r}")
