"""One update of the weights, in three parts. An engine decides only how far ahead `prepare` runs."""

from collections.abc import Iterator

import numpy as np

from replaybench.parts import blend
from replaybench.selection.isolation import seed_global_generators
from replaybench.training.learner import Learner
from replaybench.training.passes import Passes
from replaybench.training.plan import StepOutcome, StepPlan
from replaybench.training.schedule import Schedule


def step(learner: Learner, schedule: Schedule, rows: np.ndarray) -> None:
    """All the updates on one batch, each finished before the next is prepared."""
    if learner.network.uses_global_randomness:
        seed_global_generators(learner.network.streams.at("dropout", learner.progress.steps))
    for plan in prepare(learner, schedule, rows):
        account(learner, plan, update(learner, plan))


def review(learner: Learner, schedule: Schedule) -> None:
    """One pass over the buffer after a streamed task. Its items are the new batch, and nothing is drawn or stored."""
    spec, inputs, stored = learner.spec, learner.network.inputs, learner.source.stored_rows()
    if not (spec.review and schedule.epochs and len(stored)) or schedule.is_base:
        return
    rng, size = learner.network.streams.at("review", schedule.task), min(max(1, spec.largest_draw), len(stored))
    batches = rng.permutation(stored)[len(stored) % size :].reshape(-1, size)
    rates = [group["lr"] for group in learner.network.optimizer.param_groups]
    learner.network.set_rates([spec.review * rate for rate in rates])
    for number, rows in enumerate(batches, start=learner.progress.steps * spec.updates):
        augmentation = inputs.draw_augmentation(size, rng if inputs.augments else None)
        plan = StepPlan(
            task=schedule.task,
            is_base=False,
            is_last_update=True,
            stores=False,
            wanted=0,
            rows=rows,
            augmentation=augmentation,
            seen_classes=learner.seen_classes,
            draws=[],
            slots=None,
            average_share=np.array(learner.average.next_share()) if learner.average else None,
            rng=None,
            number=number,
        )
        account(learner, plan, update(learner, plan))
    learner.network.set_rates(rates)


def prepare(learner: Learner, schedule: Schedule, rows: np.ndarray) -> Iterator[StepPlan]:
    """Host: randomness, candidates and storage for each update on a batch. It never reads a weight."""
    inputs, task, is_base = learner.network.inputs, learner.told_task(schedule.task), schedule.is_base
    wanted = learner.spec.replay_batch if schedule.replay_share is None else schedule.batch - len(rows)
    _, loss, source = learner.parts_in_use(is_base)
    updates, steps = 1 if is_base else learner.spec.updates, learner.progress.steps
    learner.progress.steps += 1
    learner.note_classes(rows)
    for number in range(updates):
        is_last = number == updates - 1
        stores = is_last and not learner.progress.epoch
        rng = learner.network.streams.at("augmentation", steps * updates + number) if inputs.augments else None
        augmentation = inputs.draw_augmentation(len(rows), rng)
        draws = source.prepare_draws(task, loss.draws, wanted, rng)
        yield StepPlan(
            task=task,
            is_base=is_base,
            is_last_update=is_last,
            stores=stores,
            wanted=wanted,
            rows=rows,
            augmentation=augmentation,
            seen_classes=learner.seen_classes,
            draws=draws,
            slots=source.prepare_storage(task, rows) if stores else None,
            average_share=np.array(learner.average.next_share()) if learner.average and not is_base else None,
            rng=rng,
            number=steps * updates + number,
        )


def update(learner: Learner, plan: StepPlan) -> StepOutcome:
    """Device: scores, choice, losses and the optimiser. Only a part that `needs_host` waits for a value."""
    network, passes = learner.network, Passes(learner, plan)
    with network.cost.apart() as flops:
        network.loss_total += passes.gradients().detach()
        # Stored scores and columns are those of the weights that the batch was trained with.
        passes.source.learn(plan, passes.new, passes.replayed)
        passes.apply()
        network.clear_gradients()
        if learner.average and plan.average_share is not None:
            blend(learner.average.model, network.model, plan.average_share)
    return StepOutcome(passes.chosen, flops)


def account(learner: Learner, plan: StepPlan, outcome: StepOutcome) -> None:
    """Host: use counts, the replay record and FLOPs. It may lag behind `update`."""
    learner.network.cost.add(outcome.flops)
    for draw, positions in zip(plan.draws, outcome.chosen, strict=False):
        learner.source.account(learner.progress.task, draw, positions)
