"""From an outline, whose arms are still settings, to a section of checked runs; and the labels that arms get."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from replaybench.analysis.measures import Metric, metric_for
from replaybench.analysis.plan import Sweep
from replaybench.errors import Conflict, ReplayBenchError, naming_arm, unknown_name
from replaybench.experiments.design import ArmDesign, SectionDesign, TrialDesign, with_control
from replaybench.experiments.procedure import Grid, Procedure, is_automatic, seed_list
from replaybench.running.maker import RunMaker
from replaybench.running.preflight import preflight
from replaybench.selection.strategies import RECIPES
from replaybench.settings.checks import refuse_conflicts, why_nothing_is_replayed
from replaybench.settings.presets import PRESETS
from replaybench.spec import Control, Spec
from replaybench.training.run import Run

BOUNDS = ("finetune", "offline")

log = logging.getLogger("replaybench")

CONTENDERS = ("preset", "method", "select")  # The settings that say which learner an arm is.

Arms = dict[str, dict[str, Any]]  # By label, the settings that set each arm apart.


@dataclass(frozen=True, eq=False)
class Outline:
    """A study file, `compare` and `recommend` all write outlines, and `Designer.section` makes their runs."""

    title: str
    shared: dict[str, Any]
    arms: Arms
    seeds: Any
    procedure: Procedure
    baseline: str | None = None  # By default random replay, or else the first arm.
    controls: bool = False
    omega: bool | None = None  # By default, the data and the metric decide.
    first_seed: int = 0
    tune_by_arm: Mapping[str, Grid] = field(default_factory=dict)
    paper: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    sweep: Sweep | None = None
    allows_twins: bool = False  # A corrected default can turn two arms of a stored study file into the same run.

    def as_column(self, table: str, setting: str, value: Any) -> "Outline":
        """This section as one value's column in the table of a sweep."""
        sweep = Sweep(title=f"{table} by {setting}", setting=setting, value=str(value))
        return replace(self, title=f"{self.title}, {sweep}", sweep=sweep)


class Designer:
    """Shared settings go to the arms that can use them. One that no arm can use is refused."""

    def __init__(self) -> None:
        self.maker = RunMaker()
        self._used: set[str] = set()
        self._unused: dict[str, str] = {}
        self._given: dict[str, dict[str, Any]] = {}
        self._labels: dict[str, str] = {}

    def run_for(
        self, shared: Mapping[str, Any], of_arm: Mapping[str, Any] | None = None, label: str | None = None
    ) -> Run:
        """`of_arm` is what sets this arm apart, so all of it must have an effect. A refusal names `label`."""
        of_arm = of_arm or {}
        merged = {**shared, **of_arm}
        with naming_arm(label):
            run, unused = self.maker.make(merged)
            self._refuse({name: reason for name, reason in unused.items() if name in of_arm})
        self._used |= {name for name, value in merged.items() if value is not None} - unused.keys()
        self._unused |= unused
        self._given[run.id] = merged
        return run

    def can_run(self, shared: Mapping[str, Any], arms: Iterable[Mapping[str, Any]], name: str) -> bool:
        """Whether all of these arms can be made. If not, the user is told why `name` is left out."""
        try:
            for arm in arms:
                self.run_for(shared, arm)
        except ReplayBenchError as reason:
            log.info("%s is left out: %s", name, reason)
            return False
        return True

    def section(self, outline: Outline) -> SectionDesign[Run]:
        """The outline's arms as runs, with the bounds, tuning and controls that it asks for."""
        arms, procedure, omega = self._arms(outline), outline.procedure, outline.omega
        baseline = outline.baseline or _default_baseline(arms)
        for label in (baseline, *outline.paper):
            if label not in outline.arms:
                raise unknown_name("arm", label, outline.arms)
        _refuse_pointless(arms, outline.allows_twins)
        measure = metric_for(procedure.metric, on_losses=not arms[0].run.target.has_classes)
        if omega and measure.is_loss:
            raise ReplayBenchError("omega is a ratio of accuracies, and this target is measured by a loss")
        if omega is None:
            omega = measure.name == "omega" or arms[0].run.dataset.kind == "puzzles"
        for method in BOUNDS if procedure.bounds else ("offline",) if omega else ():
            if not any(arm.run.spec.method == method for arm in arms):
                if any(arm.label == method for arm in arms):
                    raise ReplayBenchError(f"two different arms are called {method}")
                arms.append(ArmDesign(method, self.plain_run(outline.shared, method), bound=bool(procedure.bounds)))
        if procedure.tune:
            if arms[0].run.spec.evaluate_on == "validation":
                raise ReplayBenchError("tuning uses the validation data, so the verdict cannot be on them too")
            arms = [self._tuned(arm, procedure.tune) for arm in arms]
        for arm in arms:
            _refuse_unmeasured(measure, arm, omega)
        section = SectionDesign(
            title=outline.title,
            seeds=seed_list(outline.seeds, outline.first_seed),
            arms=arms,
            baseline=baseline,
            automatic=is_automatic(outline.seeds),
            metric=measure.name,
            within=measure.default_within if procedure.within is None else procedure.within,
            reference=next(arm for arm in arms if arm.run.spec.method == "offline") if omega else None,
            sweep=outline.sweep,
        )
        if len(arms) > 1:
            self._labels |= {arm.run.with_seed(section.seeds[0]).id: arm.label for arm in arms}
        if outline.controls:
            section.arms += [control for arm in arms for control in _controls_of(arm)]
            if not any(arm.explains for arm in section.arms):
                raise ReplayBenchError("controls need a strategy other than random to explain")
        return section

    def _arms(self, outline: Outline) -> list[ArmDesign[Run]]:
        arms = []
        for label, settings in outline.arms.items():
            arm = ArmDesign(label, self.run_for(outline.shared, settings, label), paper=outline.paper.get(label, {}))
            arms.append(self._tuned(arm, outline.tune_by_arm[label]) if label in outline.tune_by_arm else arm)
        return arms

    def _tuned(self, arm: ArmDesign[Run], grid: Grid) -> ArmDesign[Run]:
        """The arm with a trial for each combination of the settings that it can use."""
        trials: dict[str, TrialDesign] = {}
        given = self._given[arm.run.id]
        for values in itertools.product(*grid.values()):
            tried = dict(zip(grid, values, strict=True))
            final = self.run_for(given | tried, label=arm.label)
            on_validation = self.run_for(given | tried | {"evaluate_on": "validation"}, label=arm.label)
            used = {name: final.settings[name] for name in tried if final.settings.get(name) is not None}
            trials.setdefault(final.id, TrialDesign(used, on_validation=on_validation, final=final))
        first, *others = trials.values()
        if others:
            first.on_validation.tasks  # noqa: B018  Building the tasks refuses one with too few samples to validate on.
        return replace(arm, run=first.final, trials=[first, *others] if others else [])

    def plain_run(self, shared: Mapping[str, Any], method: str) -> Run:
        """A learner without replay, on the shared problem."""
        settings = {**shared, "method": method, "select": None, "average": None}
        if method == "offline":  # The upper bound trains until it stops improving, whatever the others get.
            settings |= {"epochs": None, "steps_per_task": None}
        if (preset := PRESETS.get(str(settings.get("preset")))) and preset.method:
            settings["preset"] = None
            if method == "offline":  # Without the recipe's augmentation, the bound could fall below it.
                recipe, _ = self.maker.make({**shared, "method": None, "select": None})
                settings |= {
                    name: value for name in ("crop", "flip", "warp", "distort") if (value := recipe.settings[name])
                }
        return self.run_for(settings, label=method)

    def check(self, runs: Sequence[Run], runs_here: bool = True, excused: Iterable[str] = ()) -> None:
        """Refuses settings that no arm uses, and runs that cannot work. Call it once every arm has been made."""
        allowed = self._used.union(excused)
        self._refuse({name: reason for name, reason in self._unused.items() if name not in allowed})
        preflight(runs, given=self._used, runs_here=runs_here, labels=self._labels)

    def _refuse(self, unused: Mapping[str, str]) -> None:
        for name, reason in unused.items():
            if name not in (known := [*Spec.model_fields, *self.maker.keyword_names]):
                raise unknown_name("setting", name, known)
            raise Conflict(f"the setting {name} has no effect {reason}")


def _default_baseline(arms: list[ArmDesign[Run]]) -> str:
    if any(arm.label == "random" for arm in arms):
        return "random"
    random = (arm for arm in arms if (arm.run.spec.method, arm.run.spec.select) == ("replay", "random"))
    return next(random, arms[0]).label


def _refuse_pointless(arms: list[ArmDesign[Run]], allows_twins: bool) -> None:
    for position, arm in enumerate(arms):
        if twin := next((other for other in arms[:position] if other.run.id == arm.run.id), None):
            if not allows_twins:
                raise ReplayBenchError(f"{arm.label} is listed twice, also as {twin.label}")
            log.warning("the arms %s and %s have the same settings, so they share their runs", twin.label, arm.label)
        if len(arms) > 1 and (reason := why_nothing_is_replayed(arm.run.spec, arm.run.parts)):
            raise ReplayBenchError(reason)


def _refuse_unmeasured(metric: Metric, arm: ArmDesign[Run], omega: bool) -> None:
    name = metric.name
    if metric.is_retired:
        raise ReplayBenchError(f"only results of earlier releases have {name}; set average to test averaged weights")
    if metric.needs_eval_every and not arm.run.spec.eval_every:
        cause = "has no effect on" if "eval_every" in arm.run.unused else "is not set for"
        raise ReplayBenchError(f"the metric {name} needs --eval-every, which {cause} {arm.label}")
    if metric.needs_setting and not arm.run.settings[metric.needs_setting]:
        raise ReplayBenchError(f"the metric {name} needs {metric.needs_setting}=true, which {arm.label} does not have")
    if metric.needs_two_tasks and len(arm.run.tasks) < 2:
        raise ReplayBenchError(f"the metric {name} needs at least two tasks")
    if metric.needs_offline and not omega:
        raise ReplayBenchError(f"the metric {name} needs the offline reference, which is turned off")


def _controls_of(arm: ArmDesign) -> list[ArmDesign]:
    run, parts = arm.run, arm.run.parts
    if not parts.method.replays or parts.strategy.is_control:
        return []
    if run.spec.control:
        raise ReplayBenchError("give controls or one control, not both")
    controls = []
    for control in get_args(Control):
        controlled = with_control(run, control)
        try:
            refuse_conflicts(controlled.spec, run.dataset, parts)
        except ReplayBenchError as reason:
            log.info("%s has no %s control: %s", arm.label, control, reason)
        else:
            controls.append(ArmDesign(f"{arm.label}, {control}", controlled, explains=arm.label))
    return controls


def full_label(settings: Mapping[str, Any]) -> str:
    """Names every setting of an arm, as in "der entropy:hard, memory=100". Plain replay goes by its strategy alone."""
    preset, method, select = (settings.get(name) for name in CONTENDERS)
    if method == "replay" and select:
        method = None
    elif method in RECIPES:  # Such as mir, which is a strategy's name too.
        method = f"method {method}"
    learner = " ".join(str(word) for word in (preset and f"preset {preset}", method, select) if word)
    others = [f"{name}={value}" for name, value in settings.items() if name not in CONTENDERS]
    return ", ".join(filter(None, [learner, *others])) or "all runs"


def short_label(method: Any, select: Any = None) -> str:
    """Leaves out a strategy that goes without saying: "der" for "der random". Either part may be a user's function."""
    method, select = _name_of(method), "random" if select is None else _name_of(select)
    is_implied = method in RECIPES or (select == "random" and method != "replay")
    return full_label({"method": method, "select": None if is_implied else select})


def labels_of(runs: Sequence[Run]) -> list[str]:
    """Different runs with one name, such as those of two lambdas, are numbered."""
    names = [", ".join(filter(None, [short_label(run.spec.method, run.spec.select), run.spec.control])) for run in runs]
    labels = []
    for name, run in zip(names, runs, strict=True):
        namesakes = list(dict.fromkeys(runs[place].id for place, other in enumerate(names) if other == name))
        labels.append(f"{name} #{namesakes.index(run.id) + 1}" if len(namesakes) > 1 else name)
    return labels


def _name_of(part: Any) -> str:
    if isinstance(part, tuple):
        return ":".join(map(_name_of, part))
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)
