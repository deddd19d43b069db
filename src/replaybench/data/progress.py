"""Progress of slow reading: a bar on a terminal's stderr, and elsewhere a line in the log now and then."""

import logging
import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, track

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 10


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    if console.is_terminal:
        return track(items, escape(description), total, console=console, transient=True)
    return _logged(items, description, total or length_hint(items))


def _logged(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    told = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - told >= _SECONDS_BETWEEN_LINES:
            logging.getLogger("replaybench").info("%s: %s", description, f"{done / total:.0%}" if total else done)
            told = time.monotonic()
        yield item


class DownloadBar:
    """The same bar, with the part of tqdm's interface that pooch drives."""

    def __init__(self, file_name: str) -> None:
        console = Console(stderr=True)
        self._progress = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._task = self._progress.add_task(f"Downloading {escape(file_name)}", total=None)
        self.total = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, byte_count: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=byte_count)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
