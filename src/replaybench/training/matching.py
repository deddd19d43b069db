"""The compute-matched control: random replay that spends a strategy's FLOPs on a larger replay batch."""

from typing import Any

import numpy as np

from replaybench.training.learner import Learner
from replaybench.training.schedule import Lesson
from replaybench.training.setup import Setup

_PROBE_ROWS = 500


def compute_matched(setup: Setup) -> Setup:
    def changed(**settings: Any) -> Setup:
        spec = setup.spec.model_copy(update={"control": None, **settings})
        return Setup(spec, setup.dataset, None if "select" in settings else setup.score, setup.build)

    def random(replay_batch: int) -> Setup:
        candidates = setup.spec.candidates
        return changed(
            select="random:balanced" if setup.strategy.balanced else "random",
            replay_batch=replay_batch,
            candidates=candidates if candidates == "all" else max(candidates, replay_batch),
        )

    k = setup.spec.replay_batch
    plain = _flops_of_a_step(random(k))
    per_item = (_flops_of_a_step(random(2 * k)) - plain) / k
    return random(k + max(0, round((_flops_of_a_step(changed()) - plain) / per_item)) if per_item else k)


def learner_in_mid_stream(setup: Setup) -> tuple[Learner, np.ndarray]:
    """A throwaway learner with something to replay, and rows to step on. Costs depend on shapes alone."""
    learner, rows = Learner(setup), setup.tasks[0].train[:_PROBE_ROWS]
    learner.source.absorb(0, rows, 1)
    learner.source.end_task(0)
    learner.objective.end_task(rows)
    return learner, rows


def _flops_of_a_step(setup: Setup) -> float:
    learner, rows = learner_in_mid_stream(setup)
    lesson, totals = Lesson(min(1, len(setup.tasks) - 1), rows, 1, 1, False, False), learner.network.cost.totals
    # The first step may do work that the rest do not repeat.
    learner.step(lesson, rows[: setup.spec.batch])
    before = totals["flops"]
    learner.step(lesson, rows[: setup.spec.batch])
    return totals["flops"] - before
