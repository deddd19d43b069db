"""Making the runs and sections of a design from settings."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import ArmDesign, SectionDesign
from replaybench.running.maker import RunMaker
from replaybench.running.preflight import preflight
from replaybench.settings.checks import refuse_conflicts
from replaybench.settings.presets import PRESETS
from replaybench.spec import Control
from replaybench.training.run import Run

log = logging.getLogger("replaybench")


class Designer:
    """Shared settings go to the arms that can use them. One that no arm can use is refused."""

    def __init__(self) -> None:
        self.maker = RunMaker()
        self._used: set[str] = set()
        self._unused: dict[str, str] = {}
        self._excused: set[str] = set()

    def run_for(self, settings: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> Run:
        """`own` is what sets this arm apart, so all of it must have an effect."""
        merged = {**settings, **(own or {})}
        run, unused = self.maker.make(merged)
        self._used |= {name for name, value in merged.items() if value is not None} - unused.keys()
        self._unused |= unused
        _refuse({name: reason for name, reason in unused.items() if name in (own or {})})
        return run

    def excuse(self, names: Iterable[str]) -> None:
        """These settings may be meant for arms that were left out."""
        self._excused.update(names)

    def section(
        self,
        title: str,
        seeds: Sequence[int],
        arms: list[ArmDesign],
        baseline: str | None,
        shared: Mapping[str, Any],
        controls: bool = False,
        omega: bool | None = None,
    ) -> SectionDesign:
        for position, arm in enumerate(arms):
            if twin := next((other for other in arms[:position] if other.run.id == arm.run.id), None):
                raise ReplayBenchError(
                    f"{arm.label} is listed twice" + f", also as {twin.label}" * (twin.label != arm.label)
                )
            if any(other.label == arm.label for other in arms[:position]):
                raise ReplayBenchError(f"two different arms are called {arm.label}")
        section = SectionDesign(title, seeds, list(arms), baseline)
        if omega or (omega is None and arms[0].run.dataset.kind == "puzzles"):
            section.reference = next((arm.run for arm in arms if arm.run.spec.method == "offline"), None)
            if section.reference is None:
                section.reference = self.offline_reference(shared)
                section.arms.append(ArmDesign("offline", section.reference))
        if controls:
            section.arms += [control for arm in arms for control in _controls_of(arm)]
            if not any(arm.explains for arm in section.arms):
                raise ReplayBenchError("controls need a strategy other than random to explain")
        return section

    def offline_reference(self, shared: Mapping[str, Any]) -> Run:
        settings = {**shared, "method": "offline", "select": None, "average": None}
        if (preset := PRESETS.get(str(settings.get("preset")))) and preset.method:
            settings["preset"] = None
        return self.run_for(settings)

    def check(self, runs: Sequence[Run], runs_here: bool = True) -> None:
        """To be called once every arm is known, and before any trains."""
        _refuse({name: reason for name, reason in self._unused.items() if name not in self._used | self._excused})
        preflight(runs, self._used, runs_here)


def _controls_of(arm: ArmDesign) -> list[ArmDesign]:
    run, parts = arm.run, arm.run.parts
    if not parts.method.replays or parts.strategy.is_control:
        return []
    if run.spec.control:
        raise ReplayBenchError("give controls or one control, not both")
    controls = []
    for control in get_args(Control):
        controlled = replace(run, spec=run.spec.model_copy(update={"control": control}))
        try:
            refuse_conflicts(controlled.spec, run.dataset, parts)
        except ReplayBenchError as reason:
            log.info("%s has no %s control: %s", arm.label, control, reason)
        else:
            controls.append(ArmDesign(f"{arm.label}, {control}", controlled, explains=arm.label))
    return controls


def _refuse(unused: Mapping[str, str]) -> None:
    for name, reason in unused.items():
        raise ReplayBenchError(f"the setting {name} has no effect {reason}")
