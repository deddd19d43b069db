"""Many runs in one process. Each is a generator that takes turns with the others, on a CUDA stream of its own."""

import gc
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import torch

LARGEST_GROUP = 16
_ROUNDS_BETWEEN_STARTS = 4  # By then the last run has captured a graph, and its memory shows.

_Value = TypeVar("_Value")
# It yields True while it only waits for a lock. No global state may be held across a yield.
Turns = Generator[bool | None, None, _Value]


def in_turns(starts: Sequence[Callable[[], Turns[Any]]], device: torch.device) -> Iterator[tuple[int, Any]]:
    """Each run's position with what it returned or raised, as it ends. One that ran out of memory is started again."""
    waiting, width, rounds = deque(range(len(starts))), LARGEST_GROUP, 0
    active: dict[int, tuple[Turns[Any], Any]] = {}
    try:
        while waiting or active:
            is_due = rounds % _ROUNDS_BETWEEN_STARTS == 0 and len(active) < width
            if waiting and (not active or (is_due and has_room_for_another(device, len(active)))):
                position = waiting.popleft()
                active[position] = starts[position](), torch.cuda.Stream(device) if device.type == "cuda" else None
            rounds, all_wait = rounds + 1, True
            for position, (turns, stream) in list(active.items()):
                try:
                    with nullcontext() if stream is None else torch.cuda.stream(stream):
                        all_wait &= bool(next(turns))
                    continue
                except StopIteration as end:
                    value = end.value
                except (Exception, SystemExit) as error:
                    value = error
                del active[position]
                all_wait, is_crowded_out = False, is_out_of_memory(value) and bool(active)
                if is_crowded_out:
                    width, value = len(active), None
                    waiting.appendleft(position)
                if stream is not None:
                    _release_memory(stream)
                if not is_crowded_out:
                    yield position, value
            if all_wait:
                time.sleep(0.05)
    finally:
        for turns, _ in active.values():
            turns.close()


def alone(turns: Turns[_Value], device: torch.device) -> _Value:
    [(_, value)] = in_turns([lambda: turns], device)
    if isinstance(value, BaseException):
        raise value
    return value


def is_out_of_memory(error: object) -> bool:
    """CUDA's libraries have errors of their own for it."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))


def has_room_for_another(device: torch.device, runs: int) -> bool:
    """Twice what each holds now, since replay and testing come later than the first steps."""
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] > 2 * torch.cuda.memory_reserved(device) / runs


def _release_memory(stream: Any) -> None:
    gc.collect()  # A learner's parts refer to each other.
    with suppress(RuntimeError):  # After a CUDA fault, each run that it reaches reports it.
        stream.synchronize()
        torch.cuda.empty_cache()
