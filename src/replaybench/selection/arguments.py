"""Checks of the arguments of public calls."""

import operator
import reprlib
from collections.abc import Collection
from typing import Any

from replaybench.errors import ReplayBenchError, unknown_name


def shown(value: Any) -> str:
    """Any value as one short line, for an error message."""
    return " ".join(reprlib.repr(value).split())


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ReplayBenchError(f"{name} must be {wanted}, not {type(value).__name__}")


def check_name(name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise unknown_name(name, value if isinstance(value, str) else type(value), known)


def whole(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ReplayBenchError(f"{name} must be a whole number of {least} or more, not {shown(value)}")
