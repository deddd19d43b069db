"""What to replay on a data set: the contenders, the study that races them on validation data, and the advice."""

import time
from collections.abc import Mapping
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.experiments.advice import FIRST_SEED, UNMEASURED, Advice
from replaybench.experiments.choosing import WITHOUT_REPLAY, choose
from replaybench.experiments.classifier_check import WIDEST_FOR_LDA, checked_against, classifier_takes
from replaybench.experiments.comparison import listed_values
from replaybench.experiments.designer import Arms, Designer, Outline, full_label, labels_of
from replaybench.experiments.findings import Watch
from replaybench.experiments.language_race import is_for_language_model, recommend_share
from replaybench.experiments.procedure import AUTO, Procedure
from replaybench.experiments.race import run_race
from replaybench.experiments.study import Study
from replaybench.running.execution import Execution
from replaybench.settings.checks import why_nothing_is_replayed
from replaybench.settings.presets import averaging_rate
from replaybench.training.run import Run

DEFAULT_BUDGET = "10m"
_LR_FACTORS = (1.0, 0.3, 3.0)
# Yang et al. found BALD best with 2 and 5 classes in a task, and poor with 121. The limit of 10 is our guess.
_FEW_CLASSES = 10
_BEST = full_label({"preset": "best"})
_AVERAGED = "random, averaged weights"


def recommend(
    settings: Mapping[str, Any], procedure: Procedure, execution: Execution, command: str, watch: Watch | None = None
) -> Advice:
    start, designer, budget = time.monotonic(), Designer(), procedure.budget or 0
    shared = {name: value for name, value in settings.items() if value is not None}
    selects = listed_values(shared.pop("select", None), "select")
    for name in ("method", "preset", "control", "seed", "evaluate_on"):
        if name in shared:
            raise ReplayBenchError(f"recommend chooses {name} itself")
    if not budget and (selects or procedure.metric or procedure.within is not None):
        raise ReplayBenchError("select, metric and within have no effect with a budget of 0")
    if is_for_language_model(shared):
        return recommend_share(shared, selects, procedure, execution, command, watch)
    plain = designer.run_for(shared)
    if reason := why_nothing_is_replayed(plain.spec, plain.parts):
        raise ReplayBenchError(reason)
    if not budget:
        designer.check([plain])
        choice, arm, reason = _unmeasured(plain)
        run = designer.run_for(shared | arm)
        reason = f"{reason} {UNMEASURED}".strip()
        return Advice(choice, reason, _usable(shared | arm, run), run, suits_classifier=classifier_takes(run))

    outline = _outline(designer, shared, selects, procedure, plain)
    design = Study(f"What to replay on {outline.title}", [outline], designer=designer).checked_design(execution)
    race = run_race(design, execution, command, deadline=start + budget, watch=watch)
    best, reason = choose(race.section, is_decided=race.is_decided)
    tuned = best.search.chosen.settings if best.search and best.search.chosen else {}
    chosen = shared | outline.arms[best.label] | tuned
    run = designer.run_for(chosen)
    suits_classifier, on_classifier = False, ""
    if classifier_takes(run):
        suits_classifier, on_classifier = checked_against(best, designer.run_for(outline.shared | chosen))
    return Advice(
        best.label,
        " ".join(filter(None, [reason, on_classifier, race.what_is_lacking])),
        _usable(chosen, run),
        run,
        is_decided=race.is_decided,
        findings=race.findings,
        suits_classifier=suits_classifier,
    )


def _usable(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """Drops the settings that were meant for other arms, which a run of the choice alone would refuse."""
    return {
        name: value for name, value in settings.items() if name not in run.unused or run.settings.get(name) is not None
    }


def _outline(
    designer: Designer, settings: dict[str, Any], selects: list[Any], procedure: Procedure, plain: Run
) -> Outline:
    """Random replay, the recipes that can run, and the strategies, each with its learning rate tuned."""
    shared = settings | {"evaluate_on": "validation"}
    strategies = _strategies(designer, shared, selects or shortlist(plain))
    arms = {"random": strategies["random"]}
    for label, arm in ({} if selects else _recipes(plain)).items():
        if designer.can_run(shared, [arm], name=str(*arm.values())):
            arms[label] = arm
    arms |= strategies
    runs = {label: designer.run_for(shared, arm, label) for label, arm in arms.items()}
    grids = {label: {"lr": _rates_near(run.spec.lr)} for label, run in runs.items() if "lr" not in run.unused}
    return Outline(
        title=plain.dataset.name,
        shared=shared,
        arms=arms,
        seeds=AUTO,
        procedure=procedure.over(Procedure(metric="steady_accuracy" if plain.target.has_classes else "steady_loss")),
        omega=procedure.metric == "omega",
        first_seed=FIRST_SEED,
        tune_by_arm=grids,
    )


def _strategies(designer: Designer, shared: Mapping[str, Any], selects: list[Any]) -> Arms:
    """Random replay, and then each of the strategies once."""
    arms = [{"select": select} for select in ("random", *selects)]
    labelled = dict(zip(labels_of([designer.run_for(shared, arm) for arm in arms]), arms, strict=True))
    if len(labelled) < 2:
        raise ReplayBenchError("select needs a strategy other than random")
    return labelled


def _rates_near(lr: float) -> list[float]:
    return [float(f"{lr * factor:.2g}") for factor in _LR_FACTORS]


def shortlist(run: Run) -> list[str]:
    """The strategies that section 4.6 of Yang et al. makes worth trying. Most need classes."""
    if not run.target.has_classes:
        return list(run.target.shortlist)
    if max(len(task.classes) for task in run.tasks) > _FEW_CLASSES or run.family.is_pretrained:
        return ["entropy:hard", "confidence:hard", "margin:hard"]
    return ["entropy:hard", "bald:hard"]


def _recipes(run: Run) -> Arms:
    """The best preset suits small classifiers trained from scratch. Other models race only its weight averaging."""
    if not run.target.has_classes or run.family.is_pretrained:
        updates = sum(len(task.train) for task in run.tasks) / run.spec.batch * run.spec.updates * run.spec.epochs
        return {} if run.spec.average else {_AVERAGED: {"average": float(f"{averaging_rate(updates):.2g}")}}
    without_replay = list(WITHOUT_REPLAY) if run.dataset.kind == "features" else []
    if without_replay and run.dataset.x.shape[1] > WIDEST_FOR_LDA:
        without_replay.remove("slda")
    return {**{method: {"method": method} for method in without_replay}, _BEST: {"preset": "best"}}


def _unmeasured(plain: Run) -> tuple[str, dict[str, Any], str]:
    """The choice, its settings and the reason that docs/results.md supports, when nothing may be measured."""
    if plain.dataset.kind == "puzzles":
        return "random", {"select": "random"}, "On our generated puzzles, no policy is shown to beat it."
    if plain.spec.encoder and "slda" in _recipes(plain):
        return "slda", {"method": "slda"}, "It replays nothing, and on an encoder's features it often beats replay."
    if _BEST in _recipes(plain):
        return _BEST, {"preset": "best"}, "On MNIST and CIFAR-10 it is far ahead of random replay."
    return "random", {"select": "random"}, ""
