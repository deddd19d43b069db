"""One update of the weights, in three parts. An engine decides only how far ahead `prepare` runs."""

from collections.abc import Iterator

import numpy as np
import torch

from replaybench.parts import blend
from replaybench.selection.isolation import seed_global_generators
from replaybench.selection.lookahead import trained_parameters
from replaybench.training.learner import Learner
from replaybench.training.passes import Passes
from replaybench.training.plan import StepOutcome, StepPlan
from replaybench.training.schedule import Schedule, share_under_restarts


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
    seen, rate = learner.seen_classes, np.array(spec.review, np.float32)
    for rows in rng.permutation(stored)[len(stored) % size :].reshape(-1, size):
        augmentation = inputs.draw_augmentation(size, rng if inputs.augments else None)
        share = np.array(learner.average.next_share()) if learner.average else None
        plan = StepPlan(schedule.task, False, True, False, 0, rows, augmentation, seen, [], None, share, rate, None)
        account(learner, plan, update(learner, plan))


def prepare(learner: Learner, schedule: Schedule, rows: np.ndarray) -> Iterator[StepPlan]:
    """Host: randomness, candidates and storage for each update on a batch. It never reads a weight."""
    inputs, task, is_base = learner.network.inputs, learner.told_task(schedule.task), schedule.is_base
    wanted = learner.spec.replay_batch if schedule.replay_share is None else schedule.batch - len(rows)
    _, loss, source = learner.parts_in_use(is_base)
    updates, steps = 1 if is_base else learner.spec.updates, learner.progress.steps
    learner.progress.steps += 1
    learner.note_classes(rows)
    rate = np.array(share_under_restarts(learner.progress.epoch), np.float32) if learner.spec.lr_restarts else None
    for number in range(updates):
        is_last = number == updates - 1
        stores = is_last and not learner.progress.epoch
        rng = learner.network.streams.at("augmentation", steps * updates + number) if inputs.augments else None
        augmentation = inputs.draw_augmentation(len(rows), rng)
        draws = source.prepare_draws(task, loss.draws, wanted, rng)
        slots = source.prepare_storage(task, rows) if stores else None
        share = np.array(learner.average.next_share()) if learner.average and not is_base else None
        seen = learner.seen_classes
        yield StepPlan(task, is_base, is_last, stores, wanted, rows, augmentation, seen, draws, slots, share, rate, rng)


def update(learner: Learner, plan: StepPlan) -> StepOutcome:
    """Device: scores, choice, losses and the optimiser. Only a part that `needs_host` waits for a value."""
    network, passes = learner.network, Passes(learner, plan)
    with network.cost.apart() as flops:
        network.loss_total += passes.gradients().detach()
        # Stored scores and columns are those of the weights that the batch was trained with.
        passes.source.learn(plan, passes.new, passes.replayed)
        if plan.rate_share is None:
            passes.apply()
        else:
            _apply_in_part(passes, network.inputs.on_device(plan.rate_share))
        network.clear_gradients()
        if learner.average and plan.average_share is not None:
            blend(learner.average.model, network.model, plan.average_share)
    return StepOutcome(passes.chosen, flops)


def _apply_in_part(passes: Passes, share: torch.Tensor) -> None:
    """An optimiser's step is in proportion to its rate, which a graph would freeze. So the step is shortened."""
    weights = trained_parameters(passes.optimizer)
    before, undone = [weight.detach().clone() for weight in weights], 1 - share
    passes.apply()
    for weight, start in zip(weights, before, strict=True):
        weight.detach().lerp_(start, undone)


def account(learner: Learner, plan: StepPlan, outcome: StepOutcome) -> None:
    """Host: use counts, the replay record and FLOPs. It may lag behind `update`."""
    learner.network.cost.add(outcome.flops)
    for draw, positions in zip(plan.draws, outcome.chosen, strict=False):
        learner.source.account(learner.progress.task, draw, positions)
