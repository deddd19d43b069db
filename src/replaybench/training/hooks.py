"""Telling a method and a loss that a task begins or ends, and following what they then do to the model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Batch, Part, TaskView
from replaybench.models.outputs import as_built
from replaybench.parts import AveragedWeights

if TYPE_CHECKING:
    from replaybench.training.learner import Learner


def tell_parts(learner: "Learner", hook: str, task: int, rows: np.ndarray) -> None:
    network = learner.network
    if learner.run.has_users_update and (untrained := network.untrained(network.model.parameters())):
        raise ReplayBenchError(
            f"the model gained {len(untrained)} weights during a step, which nothing would train; "
            "add or unfreeze layers in begin_task or end_task"
        )
    view = TaskView(
        number=task,
        is_last=task + 1 == len(network.tasks),
        classes=network.inputs.on_device(np.unique(network.inputs.labels(rows))),
        batches=partial(_in_batches, lambda at: network.inputs.batch(rows[at]), len(rows)),
        stored=partial(_in_batches, learner.source.stored_batch, len(learner.source.stored_rows())),
    )
    for setting in ("method", "loss"):
        part: Part = getattr(learner.parts, setting)
        modes, declared = {module: module.training for module in network.model.modules()}, part.declarations()
        with network.cost.watching(), network.blame(setting):
            part.hook(hook)(view)
        _refuse_changes(declared, part.declarations(), f"the {setting} {getattr(learner.spec, setting)}")
        for module, mode in modes.items() if not as_built(network.model).training else ():
            module.training = mode
    if learner.run.has_users_update and _train_new_layers(learner):
        learner.progress.growth.append((hook, task))
    network.clear_gradients()  # What a Fisher estimate usually leaves behind must not reach the next step.


def _in_batches(batch_at: Callable[[np.ndarray], Batch], count: int, size: int) -> Iterator[Batch]:
    return (batch_at(np.arange(start, min(count, start + size))) for start in range(0, count, size))


def _refuse_changes(before: dict[str, Any], after: dict[str, Any], part: str) -> None:
    if name := next((name for name in before if before[name] is not after[name]), None):
        raise ReplayBenchError(f"{part} changes self.{name}, which the run relies on; give your attribute another name")


def _train_new_layers(learner: "Learner") -> bool:
    """Whether there were any, in the model or in a part that is a module."""
    network = learner.network
    modules = [
        network.model,
        *(part for part in (learner.parts.method, learner.parts.loss) if isinstance(part, nn.Module)),
    ]
    if not network.untrained(weight for module in modules for weight in module.parameters()):
        return False
    weights = list(dict.fromkeys(weight for module in modules for weight in module.to(network.device).parameters()))
    added = set(network.untrained(weights))
    network.follow_new_layers(weights)
    if learner.average:  # A new layer's average starts from its first weights.
        names = {name for name, weight in network.model.named_parameters() if weight in added}
        learner.average = _carried_over(learner.average, AveragedWeights(network.model, learner.spec.average), names)
    return True


def _carried_over(old: AveragedWeights, new: AveragedWeights, fresh: set[str]) -> AveragedWeights:
    """`fresh` names the weights that have no past."""
    past = dict([*old.model.named_parameters(), *old.model.named_buffers()])
    for name, tensor in (*new.model.named_parameters(), *new.model.named_buffers()):
        if name in past and name not in fresh and past[name].shape == tensor.shape:
            tensor.data.copy_(past[name])
    new.load_state_dict(old.state_dict() | {"model": new.model.state_dict()})
    return new
