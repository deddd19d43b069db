"""Seconds, floating-point operations and bytes spent by a run."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from replaybench.selection.isolation import evaluation_copy, kept_random_state


class Cost:
    """FLOPs are those of matrix products and convolutions: a price per sample, measured once, times the samples."""

    def __init__(self, device: torch.device) -> None:
        self.prices: dict[str, int] = {}
        self.device = device
        self.totals: dict[str, float] = {"train_s": 0.0, "select_s": 0.0, "eval_s": 0.0, "flops": 0, "select_flops": 0}
        self._flops, self._is_watching = self.totals, False
        self._clock: str | None = None
        self._since = 0.0
        self.selecting = _SelectionClock(self.totals)

    def count(self, kind: str, samples: int) -> None:
        self._flops["flops"] += self.prices[kind] * samples

    def count_selection(self, kind: str, samples: int) -> None:
        self.count(kind, samples)
        self._flops["select_flops"] += self.prices[kind] * samples

    def add(self, flops: dict[str, float]) -> None:
        for name, count in flops.items():
            self.totals[name] += count

    def apart(self) -> "_Swap":
        """FLOPs counted within go to the given dict, for `add`."""
        return _Swap(self, "_flops", {"flops": 0, "select_flops": 0})

    def watch(self, model: nn.Module, may_repeat_backward: bool) -> None:
        """Copies of the model keep the hook, so a part pays for its teacher's passes without saying so."""

        def count_pass(module: nn.Module, inputs: Any, logits: torch.Tensor) -> None:
            if self._is_watching:
                self.count("training" if logits.requires_grad else "forward", logits.shape[0])
                if may_repeat_backward and logits.requires_grad:
                    logits.register_hook(partial(count_backward, itertools.count()))

        def count_backward(earlier: Iterator[int], gradient: torch.Tensor) -> None:
            if next(earlier):
                self._flops["flops"] += (self.prices["training"] - self.prices["forward"]) * gradient.shape[0]

        model.register_forward_hook(count_pass)

    def watching(self, is_on: bool = True) -> "_Swap":
        return _Swap(self, "_is_watching", is_on)

    @contextmanager
    def timing(self, clock: str | None, waits: bool = True) -> Iterator[None]:
        """Runs one clock, or none, in place of the one that was running. It `waits` for the device at both ends."""
        outer = self._switch(clock, waits)
        try:
            yield
        finally:
            self._switch(outer, waits)

    def _switch(self, clock: str | None, waits: bool) -> str | None:
        if waits and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # Other runs' streams go on.
        elif waits and self.device.type == "mps":
            torch.mps.synchronize()
        now, outer = time.perf_counter(), self._clock
        if outer:
            self.totals[outer] += now - self._since
        self._clock, self._since = clock, now
        return outer


class _Swap:
    """Sets an attribute for a while. Several are entered in each step, where generators would take too long."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> Any:
        self._before, self._attributes[self._name] = self._attributes[self._name], self._value
        return self._value

    def __exit__(self, *error: object) -> None:
        self._attributes[self._name] = self._before


class _SelectionClock:
    """Runs beside the training clock. It waits for no device: a strategy that scores waits for its results anyway."""

    def __init__(self, totals: dict[str, float]) -> None:
        self.totals = totals

    def __enter__(self) -> None:
        self.since = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.totals["select_s"] += time.perf_counter() - self.since


def bytes_in(state: Any) -> int:
    """Of the tensors and arrays within it."""
    if isinstance(state, Mapping | list | tuple):
        return sum(map(bytes_in, state.values() if isinstance(state, Mapping) else state))
    return getattr(state, "nbytes", 0)


def flops_of(work: Callable[[], object]) -> int:
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    # The counter cannot see into the fused kernels for recurrent layers and attention.
    fuses, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with kept_random_state(), sdpa_kernel(SDPBackend.MATH), counter:
            work()
    finally:
        torch.backends.mkldnn.enabled = fuses
    return counter.get_total_flops()


def _convolution_backward(output: torch.Size, inputs: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each gradient costs one forward pass. Torch's own formula ignores groups."""
    is_transposed, wanted = rest[4], rest[7]
    return 2 * math.prod(inputs if is_transposed else output) * math.prod(weight[1:]) * (wanted[0] + wanted[1])


def prices_of(model: nn.Module, *pair: torch.Tensor) -> dict[str, int]:
    """FLOPs per sample of each kind of pass, from the model's arguments for two samples."""
    twin: Any = evaluation_copy(model).cpu()
    passes = {"forward": lambda: twin(*pair)}
    if any(weight.requires_grad for weight in twin.parameters()):
        passes["training"] = lambda: twin(*pair).sum().backward()
    if hasattr(twin, "replay_features"):
        passes["embedding"] = lambda: twin.replay_features(*pair)
    return {kind: flops_of(work) // 2 for kind, work in passes.items()}
