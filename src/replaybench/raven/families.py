"""The networks for puzzles, as families of models."""

from collections.abc import Callable, Sequence

from torch import nn

from replaybench.data.dataset import Dataset
from replaybench.models.family import BuiltIn, RunOfFamily
from replaybench.raven.front_end import front_end_files, load_front_end, steps_to_train
from replaybench.raven.networks import RelAIR, RelBase, ScatteringLearner, SlotReasoner, SmallReasoner
from replaybench.spec import Spec


class _WithFrontEnd(BuiltIn):
    reads = ("air_steps",)

    def conflict(self, spec: Spec, dataset: Dataset) -> str | None:
        return None if dataset.is_raven else f"model {spec.model} is for RAVEN's seven configurations"

    def prepare(self, run: RunOfFamily, on_step: Callable[[], None]) -> None:
        front_end_files(run, on_step)

    def work_before(self, runs: Sequence[RunOfFamily]) -> str | None:
        steps = steps_to_train(runs)
        return f"{steps:,} steps to train rel-air's front end" if steps else None

    def finish(self, model: nn.Module, run: RunOfFamily) -> None:
        # A rehearsal may have another model, or set air_steps to 0 and make do with an untrained front end.
        if isinstance(model, RelAIR) and run.spec.air_steps:
            load_front_end(run, model.front_end)


_PUZZLES = ("puzzles",)
FAMILIES = {
    "raven-small": BuiltIn("a small network for puzzles", lambda shape, _: SmallReasoner(shape), _PUZZLES),
    "raven-slots": BuiltIn("a tiny network on a puzzle's slots", lambda shape, _: SlotReasoner(shape), _PUZZLES),
    "rel-base": BuiltIn("Spratley et al.'s Rel-Base, for puzzles", lambda shape, _: RelBase(shape), _PUZZLES),
    "rel-air": _WithFrontEnd("Rel-Base on the objects that AIR finds", lambda shape, _: RelAIR(shape), _PUZZLES),
    "scl": BuiltIn("Wu et al.'s scattering learner, for puzzles", lambda shape, _: ScatteringLearner(shape), _PUZZLES),
}
