"""Time and memory as the stream and the buffer grow."""

import timeit
from functools import partial

import psutil
import torch
from torch import nn

from benchmarks.timing import in_turns, show
from replaybench import ReplayBuffer
from replaybench.running.maker import RunMaker
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.run import Run

_CALLS = 500


def run(repeats: int) -> None:
    _streams(repeats)
    _buffers(repeats)


def _streams(repeats: int) -> None:
    maker, settings = RunMaker(), {"data": "mnist", "select": "entropy", "test_per_task": 10, "device": "cpu"}
    runs = {name: maker.make(settings | {"samples_per_task": n})[0] for name, n in (("short", 1000), ("long", 10_000))}
    seconds = in_turns({name: partial(_training_seconds, run) for name, run in runs.items()}, repeats)
    figures = f"{seconds['long']:.2f} s / {seconds['short']:.2f} s"
    show("Ten times the stream: time", figures, seconds["long"] / seconds["short"], at_most=10.5)
    short, long = (_peak_private_megabytes(run) for run in runs.values())
    show("Ten times the stream: memory beyond the data", f"{long:.0f} MB / {short:.0f} MB", long / short, at_most=1.01)


def _training_seconds(run: Run) -> float:
    return execute(run, Checkpoints()).result["cost"]["train_s"]


def _peak_private_megabytes(run: Run) -> float:
    """Resident memory that is not mapped from files, sampled at every step."""
    process, peak = psutil.Process(), 0

    def sample(done: float, total: int) -> None:
        nonlocal peak
        memory = process.memory_info()
        peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    execute(run, Checkpoints(on_step=sample))
    return peak / 1e6


def _buffers(repeats: int) -> None:
    model, batch = nn.Linear(64, 10), (torch.randn(10, 64), torch.arange(10))
    buffers = {size: _filled(size, size, "entropy") for size in (10_000, 1_000_000)}
    calls = {"add": lambda buffer: buffer.add(batch), "sample": lambda buffer: buffer.sample(10, model, exclude_task=1)}
    for name, call in calls.items():
        small, large = in_turns({n: partial(_microseconds, call, b) for n, b in buffers.items()}, repeats).values()
        show(f"A buffer of 1,000,000 / 10,000: {name}", f"{large:.0f} us / {small:.0f} us", large / small, at_most=2)
    raven = _filled(None, 42_000, "min-replays")
    draw = in_turns({"draw": partial(_microseconds, lambda buffer: buffer.sample(32), raven)}, repeats)["draw"]
    show("A min-replays draw among 42,000 items", "milliseconds", draw / 1000)


def _filled(capacity: int | None, size: int, select: str) -> ReplayBuffer:
    buffer = ReplayBuffer(capacity, select)
    for part in range(10):
        buffer.add((torch.randn(size // 10, 64), torch.randint(10, (size // 10,))), task=part // 5)
    return buffer


def _microseconds(call, buffer: ReplayBuffer) -> float:
    return 1e6 * timeit.timeit(partial(call, buffer), number=_CALLS) / _CALLS
