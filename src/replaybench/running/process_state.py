"""What a run needs of its process, and gives back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from replaybench.selection.isolation import kept_random_state

# Torch's random state and thread count belong to the process, so threads of a Dask worker take turns.
_ONE_THREAD_AT_A_TIME = threading.RLock()  # A function that `judge` calls may start runs of its own.


@contextmanager
def repeatable_process(threads: int) -> Iterator[None]:
    """Sets what makes a run repeatable, and gives the caller's settings and random state back afterwards."""
    with _ONE_THREAD_AT_A_TIME, kept_random_state(), torch.enable_grad():
        cudnn = torch.backends.cudnn
        before = torch.get_num_threads(), cudnn.deterministic, cudnn.benchmark
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            torch.set_num_threads(before[0])
            cudnn.deterministic, cudnn.benchmark = before[1:]
