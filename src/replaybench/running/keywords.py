"""The hyperparameters of a user's part: the keywords of its constructor, or of the function itself."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from replaybench.errors import ReplayBenchError
from replaybench.spec import READ_BY_PARTS, Spec
from replaybench.training.run import UserFunction

# The arguments that a run itself gives to each kind of function.
_POSITIONAL = {"select": 3, "keep": 3, "model": 2, "loss": 1, "method": 1}
# A run uses its own settings itself, and a flat record has these two columns.
_TAKEN = (Spec.model_fields.keys() - READ_BY_PARTS) | {"id", "status"}
_PLAIN = (bool, int, float, str)
# A default of 1 may stand for any number.
_KINDS_LIKE: dict[type, list[Any]] = {bool: [bool], int: [int, float], float: [float], str: [str]}
_FROM_TEXT: Any = Annotated[int | float | bool | str, Field(union_mode="left_to_right")]


def with_keywords(function: UserFunction, setting: str, settings: Mapping[str, Any]) -> UserFunction:
    """The function with those of the settings that are its keywords, and the defaults of the others."""
    parameters = _parameters_of(function.load(), setting)
    defaults = {name: each.default for name, each in parameters.items() if isinstance(each.default, _PLAIN)}
    given = {
        name: _converted(settings[name], parameters[name]) for name in parameters if settings.get(name) is not None
    }
    changed = {name: value for name, value in given.items() if name not in defaults or value != defaults[name]}
    return replace(function, keywords=changed, defaults=defaults, keyword_names=frozenset(parameters))


def _parameters_of(part: Any, setting: str) -> dict[str, inspect.Parameter]:
    """An object has been made already, so it has none."""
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
