"""A progress bar for slow reading, shown on a terminal's stderr only."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, escape(description), total, console=console, transient=True, disable=not console.is_terminal)
