"""The errors that users are meant to see, and the checks of arguments that raise them."""

import difflib
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class ReplayBenchError(ValueError):
    """Bad input. The message is one line that names the cause, and the command prints it without a traceback."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ReplayBenchError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return ReplayBenchError(f"unknown {kind} {name!r}; {hint}")


@contextmanager
def explaining_os_errors(verb: str, path: object) -> Iterator[None]:
    """Turns an OSError into "cannot read FILE: cause". `path` is named where the error names no file."""
    try:
        yield
    except OSError as error:
        raise ReplayBenchError(f"cannot {verb} {error.filename or path}: {error.strerror or error}") from error


def outcome_of(work: Callable[[], object]) -> Any:
    """What `work` returns, or else the error that it raises. Ctrl-C is not caught."""
    try:
        return work()
    except (Exception, SystemExit) as error:
        return error


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, ReplayBenchError):
        return text
    blame = [f"{note} with " for note in getattr(error, "__notes__", ()) if note.endswith(" failed")]
    return f"{''.join(blame[:1])}{type(error).__name__}: {text}"


class Blame:
    """A context that adds a part's name to what goes wrong within it. The error keeps its type for Python callers."""

    def __init__(self, part: str) -> None:
        self.part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: Any, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, ReplayBenchError):
            error.add_note(f"{self.part} failed")


class Conflict(ReplayBenchError):
    """Settings that cannot go together in one run. In a comparison, the message gains the name of the run's arm."""


@contextmanager
def naming_arm(label: str | None, kind: type[ReplayBenchError] = Conflict) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if label is None:
            raise
        raise Conflict(f"the arm {label} cannot run: {error}") from error


class Diverged(ReplayBenchError):
    """The model's loss or outputs are no longer finite."""


class Interrupted(KeyboardInterrupt):
    """Work stopped on request, after saving. Repeating the command resumes it."""


def shown(value: Any) -> str:
    """Any value as one short line, for an error message."""
    return " ".join(reprlib.repr(value).split())


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        found = shown(value) if isinstance(value, str | int | float | None) else type(value).__name__
        raise ReplayBenchError(f"{name} should be {wanted}, not {found}")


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
