"""Results go to stdout; progress, notes and errors go to stderr. Users' text is never read as markup."""

import logging
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaybench.analysis.tables import TextTable

Advance = Callable[[float, float], None]


def complain(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a progress bar replaces it.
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


def say(text: str, bullet: str = "") -> None:
    from replaybench.analysis.text import printable

    width, indent = min(120, shutil.get_terminal_size((100, 0)).columns), " " * len(bullet)
    print(textwrap.fill(bullet + printable(text), width, subsequent_indent=indent, break_on_hyphens=False))


def show_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int] = (), wrap_at: int | None = None
) -> None:
    from replaybench.analysis.tables import table_of

    print(*table_lines(table_of(header, rows, numeric), wrap_at), sep="\n")


def table_lines(table: "TextTable", wrap_at: int | None = None) -> list[str]:
    """Only the last column can wrap, at `wrap_at` letters. No cell is ever cut, since part of a number misleads."""
    from rich.box import Box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from replaybench.analysis.text import printable

    dashes_under_header = Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    drawn = Table(
        box=dashes_under_header, show_header=any(table.header), show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for column in table.columns:
        drawn.add_column(Text(printable(column.heading)), justify="right" if column.numeric else "left")
    drawn.columns[-1].max_width, drawn.columns[-1].overflow = wrap_at, "fold"
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    lines = Console(width=sys.maxsize).render_lines(drawn, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


@contextmanager
def progress(unit: str, describe: Callable[[int | None], list[str]] = lambda width: []) -> Iterator[Advance]:
    """On a terminal, shows a bar under the lines that `describe` gives for the terminal's width.

    Elsewhere, as in a log file, it prints the count now and then, with any new lines that `describe(None)` gives.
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
        # No runs are handed out while `describe` works, so it may take only a twentieth of the time.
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
