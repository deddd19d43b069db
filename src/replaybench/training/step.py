"""One step: the updates on one batch of new samples."""

from collections.abc import Iterator

import numpy as np

from replaybench.methods.source import StepPlan
from replaybench.parts import blend
from replaybench.selection.isolation import seed_global_generators
from replaybench.training.learner import Learner
from replaybench.training.passes import Passes
from replaybench.training.schedule import Schedule


def step(learner: Learner, schedule: Schedule, rows: np.ndarray) -> None:
    if learner.network.uses_global_randomness:
        seed_global_generators(learner.network.streams.at("dropout", learner.progress.steps))
    for plan in plans(learner, schedule, rows):
        update(learner, plan)


def update(learner: Learner, plan: StepPlan) -> None:
    network, passes = learner.network, Passes(learner, plan)
    network.loss_total += passes.gradients().detach()  # The method asks for the loss, and the loss asks for replay.
    # Before the weights move, so that stored scores and logits are those that the batch was trained with.
    passes.source.learn(plan, passes.new, passes.replayed)
    passes.apply()
    network.clear_gradients()
    if learner.average and plan.average_share is not None:
        blend(learner.average.model, network.model, plan.average_share)


def plans(learner: Learner, schedule: Schedule, rows: np.ndarray) -> Iterator[StepPlan]:
    """One for each update on this batch."""
    spec, inputs, progress = learner.spec, learner.network.inputs, learner.progress
    updates = 1 if schedule.is_base else spec.updates
    numbers = range(progress.steps * updates, (progress.steps + 1) * updates)
    progress.steps += 1
    learner.note_classes(rows)
    for number in numbers:
        rng = learner.network.streams.at("augmentation", number) if inputs.augments else None
        yield StepPlan(
            task=learner.told_task(schedule.task),
            stream_task=schedule.task,
            is_base=schedule.is_base,
            number=number,
            rows=rows,
            augmentation=inputs.draw_augmentation(len(rows), rng),
            rng=rng,
            wanted=spec.replay_batch if schedule.replay_share is None else schedule.batch - len(rows),
            stores=number == numbers[-1] and not progress.epoch,
            seen_classes=learner.seen_classes,
            average_share=None if schedule.is_base else _average_share(learner),
        )


def review(learner: Learner, schedule: Schedule) -> None:
    """One pass over the buffer after a streamed task. Its items are the new batch, and nothing is drawn or stored."""
    spec, network, stored = learner.spec, learner.network, learner.source.stored_rows()
    if not (spec.review and schedule.epochs and len(stored)) or schedule.is_base:
        return
    rng, size = network.streams.at("review", schedule.task), min(max(1, spec.largest_draw), len(stored))
    batches = rng.permutation(stored)[len(stored) % size :].reshape(-1, size)
    rates = [group["lr"] for group in network.optimizer.param_groups]
    network.set_rates([spec.review * rate for rate in rates])
    for number, rows in enumerate(batches, start=learner.progress.steps * spec.updates):
        plan = StepPlan(
            task=schedule.task,
            stream_task=schedule.task,
            is_base=False,
            number=number,
            rows=rows,
            augmentation=network.inputs.draw_augmentation(size, rng if network.inputs.augments else None),
            rng=None,
            wanted=0,
            stores=False,
            seen_classes=learner.seen_classes,
            average_share=_average_share(learner),
        )
        update(learner, plan)
    network.set_rates(rates)


def _average_share(learner: Learner) -> np.ndarray | None:
    return np.array(learner.average.next_share()) if learner.average else None
