"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable


class ReplayBenchError(ValueError):
    """Bad input. The message is one line that names the cause, and the command prints it without a traceback."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ReplayBenchError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return ReplayBenchError(f"unknown {kind} {name!r}; {hint}")


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, ReplayBenchError) else f"{type(error).__name__}: {text}"


class Diverged(ReplayBenchError):
    """The model's loss or outputs are no longer finite."""


class Interrupted(KeyboardInterrupt):
    """Work stopped on request, after saving. Repeating the command resumes it."""
