"""Results go to stdout; progress, notes and errors go to stderr. Users' text is never read as markup."""

import logging
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

Advance = Callable[[float, float], None]


def complain(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar takes stderr over.
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


@contextmanager
def log_shown() -> Iterator[None]:
    log, handler = logging.getLogger("replaybench"), _ToStderr()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def say(text: str) -> None:
    from replaybench.analysis.text import printable

    print(textwrap.fill(printable(text), min(100, shutil.get_terminal_size((100, 0)).columns), break_on_hyphens=False))


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> None:
    print("\n".join(table_lines(header, rows, numeric)))


def table_lines(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> list[str]:
    """Never wraps or cuts a cell, however narrow the terminal: half a number is a wrong number."""
    from rich.cells import cell_len

    from replaybench.analysis.text import printable

    lines = [[printable(cell) for cell in line] for line in (header, *rows) if line]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if header:
        lines.insert(1, [("-" if name else " ") * width for name, width in zip(header, widths, strict=True)])

    def aligned(line: list[str]) -> str:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        sides = numeric or [False] * len(line)
        return "  ".join(p + cell if right else cell + p for cell, p, right in zip(line, pads, sides, strict=True))

    return [aligned(line).rstrip() for line in lines]


@contextmanager
def progress(unit: str, describe: Callable[[int | None], list[str]] = lambda width: []) -> Iterator[Advance]:
    """A bar on a terminal, under the lines that `describe` gives for its width.

    Elsewhere there is no width, and the count is printed now and then, with the lines that are new.
    """
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
    from rich.text import Text

    console = Console(stderr=True)
    bar = Progress(unit, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn(), console=console)
    live = Live(bar, console=console, transient=True, redirect_stdout=False, refresh_per_second=2)
    task, pause = bar.add_task(unit, total=None), 0.5 if console.is_terminal else 10
    due, told = time.monotonic() + (0 if console.is_terminal else pause), set[str]()

    def advance(done: float, total: float) -> None:
        nonlocal due
        bar.update(task, completed=done, total=total)
        if (start := time.monotonic()) < due:
            return
        lines = describe(console.width if console.is_terminal else None)
        # The workers wait while this process thinks.
        due = time.monotonic() + max(pause, 20 * (time.monotonic() - start))
        if console.is_terminal:
            live.update(Group(*(Text(line, no_wrap=True) for line in lines[: console.height - 2]), bar))
            live.start()
            return
        count = f"{unit}: {done:.3g} of {total:g}" if done % 1 else f"{unit}: {done:g} of {total:g}"
        print(count, *(line for line in lines if line not in told), sep="\n", file=sys.stderr)
        told.update(lines)

    try:
        yield advance
    finally:
        live.stop()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
