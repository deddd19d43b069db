"""Whether a run's `update` can be captured: by what its parts declare, and then by watching a few steps on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from replaybench.errors import Diverged
from replaybench.selection.isolation import kept_random_state
from replaybench.training.engine.packing import packed, unpacked
from replaybench.training.engine.planning import Planner
from replaybench.training.inputs import fits_on
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.run import Run

_ATEN = torch.ops.aten
_REASONS: dict[str, str | None] = {}  # By the id of an arm's first seed.


class NotCapturable(Exception):
    pass


def why_not_captured(run: Run) -> str | None:
    device, parts = run.device, run.parts
    strategy = parts.strategy.controlled(run.spec.control) if run.spec.control else parts.strategy
    declared = {
        "method": parts.method.needs_host or parts.method.source == "generator",
        "loss": parts.loss.needs_host,
        "keep": parts.storage.needs_host,
        "select": parts.strategy.needs_host,
        "control": strategy.needs_host,
    }
    for setting, needs_host in declared.items():
        if needs_host:
            return f"{setting}={getattr(run.spec, setting)} needs the CPU in the middle of a step"
    if run.spec.lr_restarts:
        return "a graph would freeze the learning rate, which lr_restarts changes"
    if run.spec.lr_drops != "off":
        return "a graph would freeze the learning rate, which lr_drops changes"
    if run.spec.optimizer == "muon":
        return "a graph repeats one step, and Muon moves its kernels only in every fourth"
    if run.dataset.kind == "tokens":
        return "a batch of texts is as wide as its longest one"
    if device.type == "mps":
        return "MPS has no float64 to rank in"
    if not fits_on(run.dataset, device):
        return "the data set is too large to keep on the device"
    if (key := run.with_seed(0).id) not in _REASONS:
        _REASONS[key] = None
        try:
            with kept_random_state(), suppress(Diverged):
                watch_steps(run)
        except NotCapturable as reason:
            _REASONS[key] = str(reason)
    return _REASONS[key]


def watch_steps(run: Run) -> None:
    """Raises NotCapturable if an update does what a graph could not repeat."""
    learner, schedule = in_mid_stream(run.changed(device="cpu", precision="float32"), stored_rows=64)
    planner = Planner(learner)
    operations: dict[object, list[Any]] = {}
    for number in range(3):
        for step in map(packed, planner.prepare(schedule, schedule.usual_rows)):
            plan = unpacked(step.plan, torch.frombuffer(bytearray(step.content), dtype=torch.uint8))
            if number == 0:  # The first step may build constants and the optimiser's state, so it is not watched.
                planner.update(plan)
                continue
            with without_the_host() as done:
                planner.update(plan)
            if operations.setdefault(step.shape, done) != done:
                raise NotCapturable("a step depends on a Python value that changes")


@contextmanager
def without_the_host() -> Iterator[list[Any]]:
    """Refuses whatever needs the host, and lists each operation with its arguments other than tensors."""
    with _NoReads(), _OnlyFixedOperations() as watcher:
        yield watcher.operations


class _NoReads(TorchFunctionMode):
    """Refuses reads of a tensor that the other mode cannot see, since on the CPU they skip torch's dispatcher."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.cpu, Tensor.__array__):
            raise NotCapturable(f"a step reads a value on the CPU, by {function.__name__}()")
        if function is Tensor.__getitem__ or function is Tensor.__setitem__:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            if any(isinstance(part, np.ndarray | list) for part in index):
                raise NotCapturable("a step indexes by a list or a NumPy array")
        return function(*arguments, **(keywords or {}))


class _OnlyFixedOperations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Any] = []

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if torch.Tag.data_dependent_output in operation.tags:
            raise NotCapturable("a step reads a value on the CPU")
        if operation in (_ATEN.index.Tensor, _ATEN.index_put_.default, _ATEN.index_put.default):
            is_dynamic = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            is_dynamic = torch.Tag.dynamic_output_shape in operation.tags
        if is_dynamic:
            raise NotCapturable(f"a shape in a step depends on values, in {operation}")
        if operation is _ATEN.lift_fresh.default and arguments[0].ndim:
            raise NotCapturable("a step makes a tensor from data on the CPU")
        random_state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in operation.tags else None
        result = operation(*arguments, **(keywords or {}))
        if random_state is not None and not torch.equal(random_state, torch.get_rng_state()):
            raise NotCapturable("a step draws random numbers, as dropout does")
        values = [result.item()] if operation is _ATEN.lift_fresh.default else [*arguments, *(keywords or {}).values()]
        self.operations.append((operation, [repr(value) for value in values if isinstance(value, int | float)]))
        return result
