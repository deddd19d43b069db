"""The graph engine: a block of steps is planned ahead, and an update is captured once for each shape and replayed."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import one_line
from replaybench.training.engine.group import end_turn, is_out_of_memory
from replaybench.training.engine.packing import PackedPlan, packed, unpacked
from replaybench.training.engine.planning import Planner, StepOutcome
from replaybench.training.learner import Learner
from replaybench.training.schedule import Schedule

# Shapes that keep changing would spend more on captures than they save.
_MOST_GRAPHS_IN_A_TASK = 8
_TOLERANCE = 1e-3  # As a share of a step's change to a tensor. Some kernels add in no fixed order.

Work = Callable[[], StepOutcome]


def _cuda_graph(work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    # On the run's own stream, since graphs that were captured on one stream share a cuBLAS workspace.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        # In this mode torch raises on a wait for the device. If CUDA met that wait, the process would be spoilt.
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # Torch warns that the mode is a prototype.
                torch.cuda.set_sync_debug_mode("error")
            outcome = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def replay() -> StepOutcome:
        graph.replay()
        return outcome

    return replay


# By type of device, what captures work so that it can be repeated. On other devices, steps are only planned ahead.
CAPTURES: dict[str, Callable[[Work], Work]] = {"cuda": _cuda_graph}


@dataclass(frozen=True)
class _Graph:
    inputs: Tensor
    replay: Work

    def update(self, content: Tensor) -> StepOutcome:
        self.inputs.copy_(content)
        outcome = self.replay()
        return StepOutcome(
            [positions.clone() if isinstance(positions, Tensor) else positions for positions in outcome.chosen],
            outcome.flops,
        )


class GraphEngine:
    def __init__(self, learner: Learner) -> None:
        self._planner = Planner(learner)
        self._learner, self._capture = learner, CAPTURES.get(learner.network.device.type)
        self._task = -1
        self._graphs: dict[object, _Graph] = {}
        self._recent: deque[tuple[object, Tensor]] = deque(maxlen=2 * learner.spec.updates)  # Plain steps' inputs.

    def steps(self, schedule: Schedule, batches: Sequence[np.ndarray]) -> None:
        """Ends the run's turn after each update is launched, so that other runs can launch theirs."""
        learner = self._learner
        if schedule.task != self._task:  # A new task may bring another optimiser, teacher or network.
            # All graphs are dropped together, since they share a cuBLAS workspace that is freed with any of them.
            self._task, self._graphs = schedule.task, {}
            self._recent.clear()
        block = [packed(plan) for rows in batches for plan in self._planner.prepare(schedule, rows)]
        on_host = torch.frombuffer(bytearray().join(step.content for step in block), dtype=torch.uint8)
        contents = on_host.to(learner.network.device).split([len(step.content) for step in block])
        outcomes = []
        for step, content in zip(block, contents, strict=True):
            outcomes.append(self._update(step, content))
            with learner.network.cost.timing(None, waits=False):
                end_turn()
        for step, outcome in zip(block, _on_host(outcomes), strict=True):
            self._planner.account(step.plan, outcome)

    def _update(self, step: PackedPlan, content: Tensor) -> StepOutcome:
        if graph := self._graphs.get(step.shape):
            return graph.update(content)
        # A shape's first batch runs plainly. That warms its kernels up, and an odd step is never captured.
        earlier = [inputs for shape, inputs in self._recent if shape == step.shape]
        is_usual = len(earlier) >= (1 if step.plan.is_last_update else self._learner.spec.updates - 1)
        if is_usual and self._capture and len(self._graphs) < _MOST_GRAPHS_IN_A_TASK:
            return self._checked_capture(step, content, earlier[0], self._capture)
        self._recent.append((step.shape, content))
        return self._planner.update(unpacked(step.plan, content))

    def _checked_capture(
        self, step: PackedPlan, content: Tensor, earlier: Tensor, capture: Callable[[Work], Work]
    ) -> StepOutcome:
        """Takes the step plainly and through a new graph, and keeps the graph only if the two agree."""
        learner, planner = self._learner, self._planner
        before = _copies(planner)
        expected, after = planner.update(unpacked(step.plan, content)), _copies(planner)
        if len(after) != len(before):  # This step created state, such as momentum, so it is no usual one.
            return expected
        # It is captured on an earlier step's inputs, so that the check fails if the graph froze any of them.
        inputs = earlier.clone()
        plan = unpacked(step.plan, inputs)
        try:
            graph = _Graph(inputs, capture(lambda: planner.update(plan)))
            _restore(planner, before)
            found = graph.update(content)
            if not _agree(found, expected, _copies(planner), after, before):
                raise RuntimeError("its first replay differs from a plain step")
            self._graphs[step.shape] = graph
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logging.getLogger("replaybench").warning(
                "%s goes on without graphs, since a capture failed: %s", learner.run.id, one_line(error)
            )
            self._capture, self._graphs = None, {}
            learner.network.clear_gradients()
        _restore(planner, after)
        return expected


def _copies(planner: Planner) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in planner.tensors()]


@torch.no_grad()
def _restore(planner: Planner, values: list[Tensor]) -> None:
    for tensor, value in zip(planner.tensors(), values, strict=True):
        tensor.copy_(value)


def _agree(found: StepOutcome, expected: StepOutcome, *states: list[Tensor]) -> bool:
    for positions, wanted in zip(found.chosen, expected.chosen, strict=True):
        if isinstance(wanted, Tensor) and not torch.equal(positions, wanted):
            return False
    errors = []
    for tensors in zip(*states, strict=True):
        replayed, plain, start = (tensor.double().nan_to_num(0, 0, 0) for tensor in tensors)
        errors.append((replayed - plain).norm() > _TOLERANCE * (plain - start).norm())
    return found.flops == expected.flops and not torch.stack(errors).any()


def _on_host(outcomes: list[StepOutcome]) -> list[StepOutcome]:
    """Brings the chosen positions back in one copy. This is where the CPU waits for the block to finish."""
    tensors = [positions for outcome in outcomes for positions in outcome.chosen if isinstance(positions, Tensor)]
    arrays = iter(torch.cat(tensors).cpu().split([len(positions) for positions in tensors]) if tensors else ())
    return [
        StepOutcome(
            [next(arrays).numpy() if isinstance(positions, Tensor) else positions for positions in outcome.chosen],
            outcome.flops,
        )
        for outcome in outcomes
    ]
