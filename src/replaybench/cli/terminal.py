"""Results go to stdout; progress, notes and errors go to stderr. Users' text is never read as markup."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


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


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> None:
    """Never wraps or cuts a cell, however narrow the terminal: half a number is a wrong number."""
    from rich.cells import cell_len

    from replaybench.analysis.text import printable

    lines = [[printable(cell) for cell in line] for line in (header, *rows) if line]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if header:
        lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        sides = numeric or [False] * len(line)
        cells = [pad + cell if right else cell + pad for cell, pad, right in zip(line, pads, sides, strict=True)]
        print("  ".join(cells).rstrip())


@contextmanager
def progress(unit: str) -> Iterator[Callable[[float, float], None]]:
    """A bar on a terminal; elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    console, told_at = Console(stderr=True), time.monotonic()
    columns = unit, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2)
    task = bar.add_task(unit, total=None)

    def advance(done: float, total: float) -> None:
        nonlocal told_at
        if console.is_terminal:
            bar.update(task, completed=done, total=total)
            bar.start()
        elif time.monotonic() - told_at > 10:
            told_at = time.monotonic()
            print(f"{unit}: {done:.3g} of {total:g}" if done % 1 else f"{unit}: {done:g} of {total:g}", file=sys.stderr)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
