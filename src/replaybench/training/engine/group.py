"""Many runs in one process. Each is a greenlet that takes turns with the others, on a CUDA stream of its own."""

import contextvars
import gc
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from replaybench.errors import Interrupted, outcome_of
from replaybench.files import pause

LARGEST_GROUP = 16
_ROUNDS_BETWEEN_STARTS = 4  # By then the newest run has captured a graph, so its memory can be measured.


class _Member(greenlet):
    def __init__(self, work: Callable[[], object], device: torch.device) -> None:
        super().__init__(lambda: outcome_of(work))
        self.gr_context = contextvars.copy_context()
        self.stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.is_waiting = False

    def advance(self) -> Any:
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            return self.switch()


def end_turn(is_waiting: bool = False) -> None:
    """Lets the other runs of this one's group go on. They share its thread, so it must leave no global state set."""
    if isinstance(member := getcurrent(), _Member):
        member.is_waiting = is_waiting
        assert member.parent is not None
        member.parent.switch()
    elif is_waiting:
        pause()


def wait_for_lock(should_stop: Callable[[], bool]) -> None:
    """Waits by ending the turn, since the run that has the lock may be in this one's group."""
    if should_stop():
        raise Interrupted
    end_turn(is_waiting=True)


def in_turns(runs: Sequence[Callable[[], object]], device: torch.device) -> Generator[tuple[int, Any]]:
    """Each run's position with what it returned or raised, as it ends. One that ran out of memory is started again."""
    waiting, width, rounds = deque(range(len(runs))), LARGEST_GROUP, 0
    active: dict[int, _Member] = {}
    try:
        while waiting or active:
            is_due = rounds % _ROUNDS_BETWEEN_STARTS == 0 and len(active) < width
            if waiting and (not active or (is_due and has_room_for_another(device, len(active)))):
                position = waiting.popleft()
                active[position] = _Member(runs[position], device)
            rounds += 1
            for position, member in list(active.items()):
                outcome = member.advance()
                if not member.dead:
                    continue
                del active[position]
                if isinstance(outcome, BaseException):  # Its frames would keep the run's memory from the others.
                    traceback.clear_frames(outcome.__traceback__)
                if is_crowded_out := is_out_of_memory(outcome) and bool(active):
                    width, outcome = len(active), None
                    waiting.appendleft(position)
                if member.stream is not None:
                    _release_memory(member.stream)
                if not is_crowded_out:
                    yield position, outcome
            if active and all(member.is_waiting for member in active.values()):
                pause()
    finally:
        for member in active.values():
            member.throw()


@contextmanager
def off_the_default_stream(device: torch.device) -> Iterator[None]:
    """CUDA captures no graph on the default stream. A member of a group is on a stream of its own already."""
    if device.type != "cuda" or isinstance(getcurrent(), _Member):
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield
    torch.cuda.synchronize(device)


def is_out_of_memory(error: object) -> bool:
    """This goes by the message, since cuBLAS and cuDNN do not raise torch's OutOfMemoryError."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))


def has_room_for_another(device: torch.device, runs: int) -> bool:
    """It asks for twice what each run holds now, since replay and testing will need more than the first steps."""
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] > 2 * torch.cuda.memory_reserved(device) / runs


def _release_memory(stream: Any) -> None:
    gc.collect()  # A learner's parts refer to each other.
    with suppress(RuntimeError):  # After a CUDA fault, each run that it reaches reports it.
        stream.synchronize()
        torch.cuda.empty_cache()
