"""A network, an objective and a replay source: all that changes during a run."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from replaybench.errors import Diverged
from replaybench.parts import AveragedWeights
from replaybench.training import evaluation, low_rank
from replaybench.training.generative import GeneratorSource
from replaybench.training.network import Network
from replaybench.training.objectives import LOSSES, Objective, Step
from replaybench.training.regularisers import Distillation, ElasticWeights
from replaybench.training.schedule import EarlyStopping, Lesson, lesson_for
from replaybench.training.setup import Setup, seed_global_generators
from replaybench.training.sources import BufferSource, Source

_STEPS_BETWEEN_LOSS_CHECKS = 50


@dataclass
class Progress:
    task: int = 0
    epoch: int = 0
    batch: int = 0
    steps: int = 0
    matrix: list[list[float]] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)


def _objective_for(network: Network) -> Objective:
    kind = {"distillation": Distillation, "ewc": ElasticWeights}.get(network.spec.method, LOSSES[network.spec.loss])
    return (low_rank.LowRankCrossEntropy if kind is Objective and low_rank.suits(network) else kind)(network)


class Learner:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.spec = setup, setup.spec
        self.network = Network(setup)
        self.objective = _objective_for(self.network)
        sources = {"buffer": BufferSource, "generator": GeneratorSource, None: Source}
        self.source = sources[setup.method.source](self.network)
        self.progress, self.stopping = Progress(), EarlyStopping()
        self._plain_objective, self._no_source = Objective(self.network), Source(self.network)
        self._loss_total = torch.zeros((), device=setup.device)
        self._prepare(is_base=bool(self.spec.base_epochs))

    def begin_task(self) -> Lesson:
        """Also called on resuming within a task, when there is nothing to prepare."""
        progress, method = self.progress, self.setup.method
        if not (progress.epoch or progress.batch):
            if method.restarts and progress.task:
                self.network.model = self.network.new_model()
                self._prepare(is_base=False)
            if method.schedule == "buffer":
                self.source.absorb(progress.task, self.setup.tasks[progress.task].train, 1)
        return lesson_for(self.setup, progress.task, self.source.stored_rows())

    def step(self, lesson: Lesson, rows: np.ndarray) -> None:
        network, steps = self.network, self.progress.steps
        objective = self._plain_objective if lesson.is_base else self.objective
        source = self.source if self.setup.method.replays and not lesson.is_base else self._no_source
        updates = 1 if lesson.is_base else self.spec.updates
        if network.uses_global_randomness:
            seed_global_generators(network.streams.at("dropout", steps))
        objective.observe(rows)
        batch = network.inputs.batch(rows)
        for update in range(updates):
            rng = network.streams.at("augmentation", steps * updates + update) if network.inputs.augments else None
            step = Step(lesson.task, batch, source, rng)
            self._loss_total += objective.backward(step)
            source.learn(lesson.task, step.new, step.old, update == updates - 1)
            objective.update()
            if self.average and not lesson.is_base:
                self.average.update()
        self.progress.steps += 1
        # Looking at the loss makes the host wait for the device.
        if self.progress.steps % _STEPS_BETWEEN_LOSS_CHECKS == 0:
            self._refuse_non_finite_loss()

    def end_task(self, lesson: Lesson) -> None:
        self._refuse_non_finite_loss()
        if self.stopping.best_weights:
            self.network.model.load_state_dict(self.stopping.best_weights)
        self.stopping = EarlyStopping()
        seed_global_generators(self.network.streams.at("task end", lesson.task))
        if lesson.is_base:
            self._prepare(is_base=False)
        if lesson.is_base or self.source.stores_at_task_end:
            self.source.absorb(lesson.task, lesson.rows, lesson.epochs)
        if lesson.task + 1 < len(self.setup.tasks):
            self.objective.end_task(lesson.rows)
        self.source.end_task(lesson.task)

    def model_to_test(self) -> nn.Module:
        model = self.average.model if self.average and not self._in_base_task() else self.network.model
        return evaluation.model_to_test(self.network, model, self.source.stored_rows())

    def test(self, n_tasks: int) -> list[float]:
        with self.network.cost.timing("eval_s"):
            seed_global_generators(self.network.streams.at("evaluation"))
            tasks, stored = self.setup.tasks[:n_tasks], self.source.stored_rows()
            return evaluation.accuracies(self.network, self.model_to_test(), stored, tasks, self.progress.task)

    def state(self, weights_only: bool = False) -> dict[str, Any]:
        """Plain data. `weights_only` is what base initialisation leaves, whatever the method."""
        state = {
            "model": self.network.model.state_dict(),
            "progress": asdict(self.progress),
            "cost": dict(self.network.cost.totals),
            "loss_total": self._loss_total,
        }
        if weights_only:
            return state
        return state | {
            "optimizer": self.network.optimizer.state_dict(),
            "objective": self.objective.state(),
            "source": self.source.state(),
            "average": self.average and self.average.state_dict(),
            "stopping": vars(self.stopping),
        }

    def load(self, state: dict[str, Any]) -> None:
        self.network.model.load_state_dict(state["model"])
        self.progress, self._loss_total = Progress(**state["progress"]), state["loss_total"].to(self.setup.device)
        self.network.cost.totals.update(state["cost"])
        if "optimizer" in state:
            self._prepare(self._in_base_task())
            self.network.optimizer.load_state_dict(state["optimizer"])
            self.objective.load(state["objective"])
            self.source.load(state["source"])
            self.stopping = EarlyStopping(**state["stopping"])
            if self.average:
                self.average.load_state_dict(state["average"])

    def _in_base_task(self) -> bool:
        return bool(self.spec.base_epochs) and self.progress.task == 0

    def _prepare(self, is_base: bool) -> None:
        self.network.new_optimizer(is_base)
        self.average = AveragedWeights(self.network.model, self.spec.average) if self.spec.average else None

    def _refuse_non_finite_loss(self) -> None:
        if not self._loss_total.isfinite():
            raise Diverged("the loss is NaN or infinite")
