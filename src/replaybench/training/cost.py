"""The seconds and floating-point operations spent by a run."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

from replaybench.models.building import as_built, logits_in
from replaybench.training.flops import OtherNetworks, flops_of

_ROLE = "_role_in_run"  # An attribute that marks the run's model and its layers. Their copies have it too.
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class Cost:
    """FLOPs are those of matrix products and convolutions: a price per sample, measured once, times the samples."""

    def __init__(self, device: torch.device) -> None:
        self.prices: dict[str, int] = {}
        self.device = device
        self.totals: dict[str, float] = {"train_s": 0.0, "select_s": 0.0, "eval_s": 0.0, "flops": 0, "select_flops": 0}
        self._flops, self._is_watching = self.totals, False
        self._has_users_update = False
        self._others = OtherNetworks()
        self._clock: str | None = None
        self._since = 0.0
        self.selecting = _SelectionClock(self.totals)

    def measure(self, kind: str, work: Callable[[], object]) -> None:
        """`work` is what one sample takes."""
        self.prices[kind] = flops_of(work)

    def count(self, kind: str, samples: int) -> None:
        self._flops["flops"] += self.prices[kind] * samples

    def count_selection(self, kind: str, samples: int) -> None:
        self.count(kind, samples)
        self._flops["select_flops"] += self.prices[kind] * samples

    def add(self, flops: dict[str, float]) -> None:
        for name, count in flops.items():
            self.totals[name] += count

    def apart(self) -> "_Swap":
        """FLOPs counted within go to the dict that it yields, and reach the totals only through `add`."""
        return _Swap(self, "_flops", {"flops": 0, "select_flops": 0})

    def watch(self, model: nn.Module, has_users_update: bool) -> None:
        """Counts the model's passes by a hook. Copies keep the hook, so a teacher's passes are counted too."""
        self._has_users_update = has_users_update
        self.mark(model)

        def count_pass(module: nn.Module, inputs: Any, outputs: Any) -> None:
            if self._is_watching and not self._others.is_inside_one:
                logits = logits_in(outputs)
                self.count("training" if logits.requires_grad else "forward", logits.shape[0])
                if has_users_update and logits.requires_grad:  # Each further backward pass is extra.
                    logits.register_hook(partial(count_backward, itertools.count()))

        def count_backward(earlier: Iterator[int], gradient: torch.Tensor) -> None:
            if next(earlier):
                self._flops["flops"] += (self.prices["training"] - self.prices["forward"]) * gradient.shape[0]

        as_built(model).register_forward_hook(count_pass)

    def mark(self, model: nn.Module) -> None:
        for module in model.modules():
            vars(module)[_ROLE] = "model" if module in (model, as_built(model)) else "layer"

    def watching(self, is_on: bool = True) -> AbstractContextManager[object]:
        """Counts the passes that a loss or a method makes."""
        return self._watching_users_update() if is_on and self._has_users_update else _Swap(self, "_is_watching", is_on)

    @contextmanager
    def _watching_users_update(self) -> Iterator[None]:
        def counts(module: nn.Module) -> bool:
            return self._is_watching and vars(module).get(_ROLE) != "model"

        with _Swap(self, "_is_watching", True), self._others.counted(counts, partial(self._add_to, ["flops"])):
            yield

    def with_its_networks(self, rule: _Rule) -> _Rule:
        """Counts other networks that a user's rule runs. The model view counts the passes through the run's model."""

        def counted(*arguments: Any) -> Any:
            add = partial(self._add_to, ["flops", "select_flops"])
            with self._others.counted(lambda module: _ROLE not in vars(module), add):
                return rule(*arguments)

        return cast(_Rule, counted)

    def _add_to(self, totals: list[str], flops: int) -> None:
        for name in totals:
            self._flops[name] += flops

    @contextmanager
    def timing(self, clock: str | None, waits: bool = True) -> Iterator[None]:
        """Pauses the running clock and runs this one, or none. If it `waits`, the device finishes its work first."""
        outer = self._switch(clock, waits)
        try:
            yield
        finally:
            self._switch(outer, waits)

    def _switch(self, clock: str | None, waits: bool) -> str | None:
        if waits and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # This leaves other runs' streams running.
        elif waits and self.device.type == "mps":
            torch.mps.synchronize()
        now, outer = time.perf_counter(), self._clock
        if outer:
            self.totals[outer] += now - self._since
        self._clock, self._since = clock, now
        return outer


class _Swap:
    """Sets an attribute for a while. Each step enters several, for which `contextmanager` would be too slow."""

    def __init__(self, owner: object, name: str, value: Any) -> None:
        self._attributes, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> Any:
        self._before, self._attributes[self._name] = self._attributes[self._name], self._value
        return self._value

    def __exit__(self, *error: object) -> None:
        self._attributes[self._name] = self._before


class _SelectionClock:
    """Runs while the training clock does. It need not wait for the device, since reading any scores does so."""

    def __init__(self, totals: dict[str, float]) -> None:
        self.totals = totals

    def __enter__(self) -> None:
        self.since = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.totals["select_s"] += time.perf_counter() - self.since
