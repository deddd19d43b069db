"""A network, a run's parts and a replay source: all that changes during a run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.errors import Diverged
from replaybench.methods.base import Loss, Method
from replaybench.methods.generative import GeneratorSource
from replaybench.methods.source import Source
from replaybench.methods.table import Parts
from replaybench.models.building import Build, as_built
from replaybench.part_state import UnsavableState, bytes_in, saved_state
from replaybench.parts import AveragedWeights, reestimate_norm
from replaybench.selection.isolation import isolated, seed_global_generators
from replaybench.training import evaluation, low_rank
from replaybench.training.buffer_source import BufferSource
from replaybench.training.hooks import CheckedUpdate, tell_parts
from replaybench.training.network import Network
from replaybench.training.run import Run
from replaybench.training.schedule import EarlyStopping, Schedule, schedule_for

_NO_REPLAY = Source()


@dataclass
class Progress:
    task: int = 0
    epoch: int = 0
    batch: int = 0
    steps: int = 0
    matrix: list[list[float]] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)
    # The outcomes of the test items behind each of those figures, packed by the target.
    matrix_items: list[list[bytes]] = field(default_factory=list)
    curve_items: list[list[bytes]] = field(default_factory=list)
    # In a blurry stream, what each test item adds to the accuracy on the classes seen, summed over all tests.
    anytime: Tensor | None = None
    anytime_points: int = 0
    # Each test item's outcomes summed over the snapshots behind the steady metric, and the learning rates at each.
    snapshot_sums: Tensor | None = None
    snapshot_rates: list[list[float]] = field(default_factory=list)
    # Each hook in which the user's parts added layers, with its task. Resuming calls these again to get them back.
    growth: list[tuple[str, int]] = field(default_factory=list)
    held_out: list[int] = field(default_factory=list)  # The rows that a part keeps out of this task's steps.


class Learner:
    def __init__(self, run: Run, build: Build | None = None) -> None:
        self.run, self.spec, self.parts = run, run.spec, run.new_parts()
        self.network = network = Network(run, build)
        method, loss = self.parts.method, self.parts.loss
        self.source = _source_for(network, self.parts)
        descent = low_rank.LowRankDescent(network) if low_rank.suits(network, self.parts) else method
        self.checked = CheckedUpdate(network, descent, loss) if run.has_users_update else None
        self._in_stream = (self.checked, self.checked) if self.checked else (descent, loss)
        self._in_base = Method(), Loss()  # Base initialisation is the same for every method.
        self._given_the_model = method, loss, descent, *self._in_base
        self._replays = method.replays
        # If the loss is a plain sum, a strategy that looks ahead can reuse the gradient of the new batch.
        is_plain = not (method.overrides("gradients") or loss.overrides("total", "new"))
        looks_ahead = {"incoming", "logits"} <= self.parts.strategy.needs
        self.lends_gradient = looks_ahead and is_plain and run.spec.loss_scale == "sum" and run.spec.fast_paths
        self.progress, self.stopping = Progress(), EarlyStopping()
        self.seen_classes = np.zeros(len(network.dataset.class_names), bool)
        self.start_training(is_base=bool(self.spec.base_epochs))

    def parts_in_use(self, is_base: bool) -> tuple[Method, Loss, Source]:
        if is_base:
            return *self._in_base, _NO_REPLAY
        return *self._in_stream, self.source if self._replays else _NO_REPLAY

    def note_classes(self, rows: np.ndarray) -> None:
        labels = self.network.inputs.labels(rows)
        if not self.seen_classes[labels].all():
            self.seen_classes = self.seen_classes.copy()  # Plans that the graph engine made ahead still refer to it.
            self.seen_classes[labels] = True

    def begin_task(self) -> Schedule:
        """It is also called on resuming within a task, and then skips what the checkpoint has done already."""
        progress, method, network = self.progress, self.parts.method, self.network
        is_new = not (progress.epoch or progress.batch)
        if is_new and method.restarts and progress.task:
            network.new_model()
            progress.growth.clear()
            self.start_training(is_base=False)
        network.follow_scale(progress.task, is_new)
        if method.enter_task(progress.task):
            network.measure_prices()
        if is_new and method.schedule == "buffer":
            self.source.absorb(progress.task, network.tasks[progress.task].train, 1)
        schedule = schedule_for(network, method, progress.task, self.source.stored_rows())
        if is_new and not schedule.is_base:
            seed_global_generators(network.streams.at("task start", schedule.task))
            tell_parts(self, "begin_task", schedule.task, schedule.new_rows)
        schedule = schedule.without(progress.held_out)
        # The classes seen so far are worked out again here, so that a checkpoint need not hold them.
        arrived = [schedule.rows] if progress.epoch else schedule.batches(network, 0)[: progress.batch]
        for rows in (*(task.train for task in network.tasks[: progress.task]), *arrived):
            self.note_classes(rows)
        return schedule

    def end_task(self, schedule: Schedule) -> None:
        self.refuse_non_finite_loss()
        if self.stopping.best_weights:
            self.predicting_model.load_state_dict(self.stopping.best_weights)
        self.stopping = EarlyStopping()
        seed_global_generators(self.network.streams.at("task end", schedule.task))
        if schedule.is_base:
            self.start_training(is_base=False)
        is_known = not schedule.epochs and self.parts.method.replays
        if schedule.is_base or is_known or self.source.stores_at_task_end:
            self.source.absorb(schedule.task, schedule.new_rows, schedule.epochs or 1)
        tell_parts(self, "end_task", schedule.task, schedule.new_rows)
        self.source.end_task(schedule.task)

    @property
    def predicting_model(self) -> nn.Module:
        return self.average.model if self.average and not self.in_base_task() else self.network.model

    def model_to_test(self) -> nn.Module:
        model, stored = self.predicting_model, self.source.stored_rows()
        if not (self.spec.reestimate_norm and len(stored)):
            return model
        count = math.ceil(len(stored) / 100)
        return reestimate_norm(model, (self.network.inputs.x(stored[start::count]) for start in range(count)))

    def test(self, n_tasks: int, mask: str | None = None) -> list[np.ndarray]:
        """Each test item's outcome in the first so many tasks, by task."""
        with self._testing() as tester:
            tasks = self.network.tasks[:n_tasks]
            return [tester.outcomes(number, task.test, mask) for number, task in enumerate(tasks)]

    def test_items(self, wanted: list[np.ndarray]) -> list[np.ndarray]:
        """`wanted` holds a mask over each task's test items. A task with none is left out."""
        rows = [task.test[mask] for task, mask in zip(self.network.tasks, wanted, strict=True)]
        with self._testing() as tester:
            return [tester.outcomes(number, of_task) for number, of_task in enumerate(rows) if len(of_task)]

    def outputs_on_a_few_items(self) -> Tensor:
        tasks = self.network.tasks
        with self._testing() as tester:
            return torch.cat([tester.outputs(number, tasks[number].test[:2]) for number in (0, len(tasks) - 1)])

    def classes_so_far(self) -> np.ndarray:
        if self.spec.scenario == "blurry":
            return np.flatnonzero(self.seen_classes)
        return np.concatenate([task.classes for task in self.network.tasks[: self.progress.task + 1]])

    @contextmanager
    def _testing(self) -> Iterator[evaluation.Tester]:
        network = self.network
        with network.cost.timing("eval_s"):
            seed_global_generators(network.streams.at("evaluation"))
            model = self.model_to_test()
            method = self.parts.method
            with isolated(model), isolated(method) if isinstance(method, nn.Module) else nullcontext(), torch.no_grad():
                yield evaluation.Tester(network, model, method, self.source.stored_rows(), self.classes_so_far())

    def add_anytime_point(self, outcomes: list[np.ndarray]) -> None:
        rows, progress = np.concatenate([task.test for task in self.network.tasks]), self.progress
        if (counted := self.seen_classes[self.network.inputs.labels(rows)]).any():
            parts = torch.from_numpy(np.concatenate(outcomes) * counted / counted.sum())
            progress.anytime = parts if progress.anytime is None else progress.anytime + parts
            progress.anytime_points += 1

    def anytime_scores(self) -> np.ndarray | None:
        """A score for each test item of a blurry stream, such that the tasks' means average to anytime accuracy."""
        sizes, progress = [len(task.test) for task in self.network.tasks], self.progress
        if progress.anytime is None:
            return None
        return progress.anytime.numpy() * np.repeat(sizes, sizes) * len(sizes) / progress.anytime_points

    def stored_bytes(self) -> int:
        """What the learner keeps besides one network and its optimiser."""
        network, method = self.network, self.parts.method
        kept = method.further_networks() + ([self.average.model] if self.average else [])
        states: list[Any] = [model.state_dict() for model in kept]
        with suppress(UnsavableState):
            states += [saved_state(part) for part in self.parts.by_setting().values()]
        rows = [task.train for task in network.tasks if method.schedule == "cumulative"]
        return bytes_in(states) + self.source.stored_bytes() + sum(map(network.inputs.bytes_of, rows))

    def refuse_non_finite_loss(self) -> None:
        if not self.network.loss_total.isfinite():
            raise Diverged("the loss is NaN or infinite")

    def in_base_task(self) -> bool:
        return bool(self.spec.base_epochs) and self.progress.task == 0

    def start_training(self, is_base: bool) -> None:
        network = self.network
        weights: list[Tensor] = []
        for part in self._given_the_model:
            # Not by setattr, which would make the model a layer of a part that is a module.
            vars(part).update(settings=self.spec, model=as_built(network.model), target=network.target)
            if isinstance(part, nn.Module) and not is_base:
                weights += part.to(network.device).parameters()
        network.new_optimizer(is_base, list(dict.fromkeys(weights)))
        self.average = AveragedWeights(network.model, self.spec.average) if self.spec.average else None


def _source_for(network: Network, parts: Parts) -> Source:
    """Its strategy is under the run's control, and the networks that a user's rules run count towards the FLOPs."""
    strategy, storage, counted = parts.strategy, parts.storage, network.cost.with_its_networks
    if "select" in network.run.functions:
        cached_score = strategy.cached_score and counted(strategy.cached_score)
        strategy = replace(strategy, rule=counted(strategy.rule), cached_score=cached_score)
    if "keep" in network.run.functions:
        storage = replace(storage, place=counted(storage.place))
    if network.spec.control:
        strategy = strategy.controlled(network.spec.control)
    if parts.method.source == "buffer":
        return BufferSource(network, replace(parts, strategy=strategy, storage=storage))
    return GeneratorSource(network, strategy) if parts.method.source else _NO_REPLAY
