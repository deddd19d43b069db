"""Calling the hooks of a method and a loss, checking what they give back, and training any layers that they add."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from replaybench.errors import ReplayBenchError
from replaybench.methods.base import Batch, Loss, Method, Part, Step, TaskView
from replaybench.models.building import as_built
from replaybench.parts import AveragedWeights
from replaybench.selection.lookahead import trained_parameters
from replaybench.training.network import Network, described

if TYPE_CHECKING:
    from replaybench.training.learner import Learner


class CheckedUpdate(Method, Loss):
    """Stands in a step for both the method and the loss, if either is the user's, and names the one at fault."""

    def __init__(self, network: Network, method: Method, loss: Loss) -> None:
        self._network, self._parts = network, {"method": method, "loss": loss}
        self.called: set[str] = set()  # The hooks that steps have reached, and "replay" once one has asked for it.

    def gradients(self, step: Step) -> Tensor:
        loss = self._loss_from("method", "gradients", step)
        weights = trained_parameters(step.optimizer)
        if not self._parts["method"].overrides("apply") and all(weight.grad is None for weight in weights):
            raise ReplayBenchError(
                f"the method {self._network.spec.method} left no gradient; call backward() or step.set_gradient()"
            )
        return loss

    def apply(self, step: Any) -> None:
        with self._network.blame("method"):
            self._parts["method"].hook("apply")(step)
        if step.has_drawn:
            self.called.add("replay")

    def total(self, step: Step) -> Tensor:
        return self._loss_from("loss", "total", step)

    def new(self, step: Step, batch: Batch) -> Tensor:
        return self._loss_from("loss", "new", step, batch)

    def old(self, step: Step, *batches: Batch) -> Tensor:
        return self._loss_from("loss", "old", step, *batches)

    def _loss_from(self, setting: str, hook: str, *arguments: Any) -> Tensor:
        self.called.add(hook)
        with self._network.blame(setting):
            loss = self._parts[setting].hook(hook)(*arguments)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ReplayBenchError(
                f"the {setting} {getattr(self._network.spec, setting)} must return a loss from {hook}() "
                f"as a tensor with no dimensions, not {described(loss)}"
            )
        return loss


def tell_parts(learner: "Learner", hook: str, task: int, rows: np.ndarray) -> None:
    """Calls `begin_task` or `end_task` of the method and of the loss."""
    network = learner.network
    if learner.run.has_users_update and (untrained := network.untrained(network.model.parameters())):
        raise ReplayBenchError(
            f"the model gained {len(untrained)} weights during a step, which nothing would train; "
            "add or unfreeze layers in begin_task or end_task"
        )
    if hook == "begin_task":
        learner.progress.held_out = []
    held_out = np.array(learner.progress.held_out, np.int64)
    view = TaskView(
        number=task,
        is_last=task + 1 == len(network.tasks),
        classes=network.inputs.on_device(np.unique(network.inputs.labels(rows))),
        batches=partial(_in_batches, lambda at: network.inputs.batch(rows[at]), len(rows)),
        stored=partial(_in_batches, learner.source.stored_batch, len(learner.source.stored_rows())),
        hold_out=partial(_hold_out, learner, hook, rows),
        held_out=partial(_in_batches, lambda at: network.inputs.batch(held_out[at]), len(held_out)),
    )
    for setting in ("method", "loss"):
        part: Part = getattr(learner.parts, setting)
        modes, declared = {module: module.training for module in network.model.modules()}, part.declarations()
        with network.cost.watching(), network.blame(setting):
            part.hook(hook)(view)
        _refuse_changes(declared, part.declarations(), f"the {setting} {getattr(learner.spec, setting)}")
        if not as_built(network.model).training:  # The hook called model.eval(), which must not outlast it.
            for module, mode in modes.items():
                module.training = mode
    if learner.run.has_users_update and _train_new_layers(learner):
        learner.progress.growth.append((hook, task))
    network.clear_gradients()  # Gradients that a hook left, as a Fisher estimate does, must not reach a step.


def _hold_out(learner: "Learner", hook: str, task_rows: np.ndarray, rows: np.ndarray) -> None:
    if hook != "begin_task" or learner.parts.method.replays:
        raise ReplayBenchError('task.hold_out works in begin_task, and not with replay drawn in each step; use "mixed"')
    known, rows = np.concatenate([task_rows, learner.source.stored_rows()]), np.asarray(rows)
    if rows.ndim != 1 or rows.dtype == bool or not np.isin(rows, known).all():
        raise ReplayBenchError("task.hold_out takes the rows of samples in the task or the buffer, as in batch.rows")
    held_out = np.union1d(learner.progress.held_out, rows).astype(np.int64)
    if np.isin(known, held_out).all():
        raise ReplayBenchError("task.hold_out leaves nothing to train on")
    learner.progress.held_out = held_out.tolist()


def _in_batches(batch_at: Callable[[np.ndarray], Batch], count: int, size: int) -> Iterator[Batch]:
    return (batch_at(np.arange(start, min(count, start + size))) for start in range(0, count, size))


def _refuse_changes(before: dict[str, Any], after: dict[str, Any], part: str) -> None:
    if name := next((name for name in before if before[name] is not after[name]), None):
        raise ReplayBenchError(f"{part} changes self.{name}, which the run relies on; give your attribute another name")


def _train_new_layers(learner: "Learner") -> bool:
    """Hands the optimiser any new layers of the model, or of a part that is a module. False if there are none."""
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
    """The new average, holding the old one's values for all weights but those that `fresh` names."""
    past = dict([*old.model.named_parameters(), *old.model.named_buffers()])
    for name, tensor in (*new.model.named_parameters(), *new.model.named_buffers()):
        if name in past and name not in fresh and past[name].shape == tensor.shape:
            tensor.data.copy_(past[name])
    new.load_state_dict(old.state_dict() | {"model": new.model.state_dict()})
    return new
