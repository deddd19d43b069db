"""A learner as plain data, and back."""

import copy
from dataclasses import replace
from typing import Any

from replaybench.errors import one_line
from replaybench.methods.table import Parts
from replaybench.part_state import UnsavableState, load_state, saved_state, unsaved_name
from replaybench.selection.isolation import kept_random_state
from replaybench.training.hooks import tell_parts
from replaybench.training.learner import Learner, Progress
from replaybench.training.schedule import EarlyStopping


def state_of(learner: Learner, weights_only: bool = False) -> dict[str, Any]:
    """Plain data. `weights_only` is what base initialisation leaves, whatever the method."""
    state = {
        "model": learner.network.model.state_dict(),
        "progress": vars(learner.progress),
        "cost": dict(learner.network.cost.totals),
        "loss_total": learner.network.loss_total,
    }
    if weights_only:
        return state
    return state | {
        "optimizer": learner.network.optimizer.state_dict(),
        "parts": _states_of_parts(learner),
        "resting": [name for name, module in learner.network.model.named_modules() if not module.training],
        "frozen": [name for name, weight in learner.network.model.named_parameters() if not weight.requires_grad],
        "source": learner.source.state(),
        "average": learner.average and learner.average.state_dict(),
        "stopping": vars(learner.stopping),
    }


def _states_of_parts(learner: Learner) -> dict[str, Any]:
    states = {}
    for setting, part in learner.parts.by_setting().items():
        try:
            with learner.network.blame(setting):
                states[setting] = saved_state(part)
        except UnsavableState as reason:
            raise _unsavable(learner, [setting], str(reason)) from None
    return states


def checked_state(learner: Learner) -> dict[str, Any]:
    """The user's parts are compared with fresh copies that load the state, so that none resumes wrongly."""
    state = state_of(learner)
    users_parts = [setting for setting in learner.parts.by_setting() if setting in learner.run.functions]
    if not users_parts:
        return state
    with kept_random_state():
        if learner.run.has_users_update:  # It may have changed the model or the optimiser too.
            twin = Learner(learner.run)
            try:
                restore(twin, copy.deepcopy(state))
            except Exception as error:
                raise _unsavable(learner, users_parts, f"it does not load ({one_line(error)})") from None
            fresh = twin.parts
        else:
            _load_parts(learner, fresh := learner.run.new_parts(), state["parts"])
    for setting in users_parts:
        if name := unsaved_name(
            learner.parts.by_setting()[setting], fresh.by_setting()[setting], learner.network.activations
        ):
            raise _unsavable(learner, [setting], f"{name} changes, and no state_dict() and load_state_dict() keep it")
    return state


def _unsavable(learner: Learner, settings: list[str], reason: str) -> UnsavableState:
    parts = " and ".join(f"{setting}={getattr(learner.spec, setting)}" for setting in settings)
    return UnsavableState(f"the state of {parts} cannot be saved: {reason}. An interrupted run will start again")


def _load_parts(learner: Learner, parts: Parts, states: dict[str, Any]) -> None:
    for setting, part in parts.by_setting().items():
        with learner.network.blame(setting):
            load_state(part, states.get(setting))


def restore(learner: Learner, state: dict[str, Any]) -> None:
    progress = Progress(**state["progress"])
    learner.progress = replace(progress, growth=[])
    if "optimizer" in state:
        learner.start_training(learner.in_base_task())
        learner.source.load(state["source"])
    for hook, task in progress.growth:
        tell_parts(learner, hook, task, learner.network.tasks[task].train)
    learner.network.model.load_state_dict(state["model"])
    learner.progress, learner.network.loss_total = progress, state["loss_total"].to(learner.network.device)
    learner.network.cost.totals.update(state["cost"])
    if "optimizer" in state:
        learner.network.optimizer.load_state_dict(state["optimizer"])
        _load_parts(learner, learner.parts, state["parts"])
        for name, module in learner.network.model.named_modules():
            module.training &= name not in state["resting"]
        for name, weight in learner.network.model.named_parameters():
            weight.requires_grad &= name not in state["frozen"]
        learner.stopping = EarlyStopping(**state["stopping"])
        if learner.average:
            learner.average.load_state_dict(state["average"])
