"""Ctrl-C and SIGTERM. Our runs save and stop at their next step, but a function that `judge` calls has no steps."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

from replaybench.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """A process started here inherits the mask, so Ctrl-C cannot break into its imports and print a traceback."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it clears the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def stop_signals_handled(handler: Any) -> Iterator[None]:
    """Only the main thread gets signals, so on any other this does nothing."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def stop_signals_raised() -> Iterator[None]:
    """A signal breaks into the code within, and then goes to the handler that it would have had.

    Training code often catches Ctrl-C and returns what it has, which must not pass for a finished run.
    """
    received: list[int] = []

    def break_in(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise Interrupted(number)

    try:
        with stop_signals_handled(break_in):
            yield
    except Interrupted as stop:
        received += stop.args  # A run that the code started has handlers of its own.
        raise
    finally:
        if received:
            signal.raise_signal(received[0])
            raise Interrupted(received[0])
