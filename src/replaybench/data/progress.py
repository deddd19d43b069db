"""A progress bar for slow reading, shown on a terminal's stderr only."""

from collections.abc import Iterable
from typing import Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, track

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, escape(description), total, console=console, transient=True, disable=not console.is_terminal)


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
