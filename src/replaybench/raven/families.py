"""The networks for puzzles, as families of models."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from replaybench.data.dataset import Dataset
from replaybench.models.family import BuiltIn, RunOfFamily
from replaybench.raven.air_training import configurations_in, front_end_of, steps_to_train, with_weights
from replaybench.raven.networks import RelAIR, RelBase, ScatteringLearner, SlotReasoner, SmallReasoner
from replaybench.raven.networks.front_end import FrontEnd
from replaybench.spec import Spec


class _WithFrontEnd(BuiltIn):
    reads = ("air_steps",)

    def conflict(self, spec: Spec, dataset: Dataset) -> str | None:
        return None if dataset.is_raven else f"model {spec.model} is for RAVEN's seven configurations"

    def prepare(self, run: RunOfFamily, on_step: Callable[[], None]) -> None:
        front_end_of(run, on_step)

    def work_before(self, runs: Sequence[RunOfFamily]) -> str | None:
        steps = steps_to_train(runs)
        return f"{steps:,} steps to train rel-air's front end" if steps else None

    def finish(self, model: nn.Module, run: RunOfFamily) -> None:
        # A rehearsal sets air_steps to 0, and makes do with no AIR.
        front_end = front_end_of(run) if run.spec.air_steps else FrontEnd(configurations_in(run))
        for solver in _solvers_in(model):
            solver.front_end = front_end

    def beside_weights(self, model: nn.Module) -> Any:
        airs = (pair for solver in _solvers_in(model) for pair in solver.front_end.airs.items())
        return {name: air.cpu().state_dict() for name, air in airs}

    def restore(self, model: nn.Module, beside_weights: Any) -> None:
        for solver in _solvers_in(model):
            solver.front_end = with_weights(beside_weights)


def _solvers_in(model: nn.Module) -> list[RelAIR]:
    """A method may wrap the network, or keep several."""
    return [module for module in model.modules() if isinstance(module, RelAIR)]


_PUZZLES = ("puzzles",)
FAMILIES = {
    "raven-small": BuiltIn("a small network for puzzles", lambda shape, _: SmallReasoner(shape), _PUZZLES),
    "raven-slots": BuiltIn("a tiny network on a puzzle's slots", lambda shape, _: SlotReasoner(shape), _PUZZLES),
    "rel-base": BuiltIn("Spratley et al.'s Rel-Base, for puzzles", lambda shape, _: RelBase(shape), _PUZZLES),
    "rel-air": _WithFrontEnd("Rel-Base on the objects that AIR finds", lambda shape, _: RelAIR(shape), _PUZZLES),
    "scl": BuiltIn("Wu et al.'s scattering learner, for puzzles", lambda shape, _: ScatteringLearner(shape), _PUZZLES),
}
