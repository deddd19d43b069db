"""What to replay on a data set: the contenders, the study that races them on validation data, and the advice."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.errors import ReplayBenchError
from replaybench.experiments.choosing import WITHOUT_REPLAY, choose
from replaybench.experiments.comparison import listed_values
from replaybench.experiments.designer import Arms, Designer, Outline, full_label, labels_of
from replaybench.experiments.findings import Findings, Watch
from replaybench.experiments.procedure import AUTO, Procedure
from replaybench.experiments.race import run_race
from replaybench.experiments.study import Study
from replaybench.running.execution import Execution
from replaybench.settings.checks import why_nothing_is_replayed
from replaybench.settings.presets import averaging_rate
from replaybench.training.run import Run

DEFAULT_BUDGET = "10m"
_LR_FACTORS = (1.0, 0.3, 3.0)
_FIRST_SEED = 3000  # A race shares no seed with its tuning, or with a later `compare` that tests its advice.
_SHARES = (0.25, 0.05, 0.01, 0.0)  # For a language model. The baseline and the strategies replay the first.
# Yang et al. found BALD best with 2 and 5 classes in a task, and poor with 121. The limit of 10 is our guess.
_FEW_CLASSES = 10
_BEST = full_label({"preset": "best"})
_AVERAGED = "random, averaged weights"
_WIDEST_FOR_LDA = 4096  # Its matrix grows with the square of the features, and solving it with the cube.


@dataclass(frozen=True)
class Advice:
    """`settings` are the keywords that make `run`. `findings` is None if nothing was run."""

    choice: str
    reason: str
    settings: dict[str, Any]
    run: Run
    is_decided: bool = False  # If not, the choice is only where to start.
    findings: Findings | None = None


def recommend(
    settings: Mapping[str, Any], procedure: Procedure, execution: Execution, command: str, watch: Watch | None = None
) -> Advice:
    start, designer, budget = time.monotonic(), Designer(), procedure.budget or 0
    shared = {name: value for name, value in settings.items() if value is not None}
    selects = listed_values(shared.pop("select", None), "select")
    for name in ("method", "preset", "control", "seed", "evaluate_on"):
        if name in shared:
            raise ReplayBenchError(f"recommend chooses {name} itself")
    plain = designer.run_for(shared)
    is_language_model = plain.target.is_sequence
    if is_language_model and len(plain.tasks) < 2:
        raise ReplayBenchError("recommend needs an old text and a new one, as in --data old.txt,new.txt")
    if is_language_model:  # The Trainer call that is advised trains on the new text alone, so the race must too.
        shared.setdefault("pretrained_tasks", len(plain.tasks) - 1)
        plain = designer.run_for(shared)
    if reason := why_nothing_is_replayed(plain.spec, plain.parts):
        raise ReplayBenchError(reason)
    if not budget:
        if selects or procedure.metric or procedure.within is not None:
            raise ReplayBenchError("select, metric and within have no effect with a budget of 0")
        designer.check([plain])
        choice, arm, reason = _unmeasured(plain, is_language_model)
        reason = f"{reason} Nothing was measured on your data; give a budget to test this.".strip()
        run = designer.run_for(shared | arm)
        return Advice(choice, reason, _usable(shared | arm, run), run)

    outline = Outline(
        title=plain.dataset.name,
        shared=shared | {"evaluate_on": "validation"},
        arms={},
        seeds=AUTO,
        procedure=procedure,
        omega=procedure.metric == "omega",
        first_seed=_FIRST_SEED,
    )
    if is_language_model:
        question, outline = "How much to replay", _with_shares(designer, outline, selects or shortlist(plain))
    else:
        question, outline = "What to replay", _with_learners(designer, outline, selects, plain)
    design = Study(f"{question} on {outline.title}", [outline], designer=designer).checked_design(execution)
    race = run_race(design, execution, command, deadline=start + budget, watch=watch)
    shares = {label: arm["replay_share"] for label, arm in outline.arms.items() if "replay_share" in arm}
    best, reason = choose(race.section, shares, is_decided=race.is_decided)
    reason = f"{reason} {race.what_is_lacking}".strip()
    tuned = best.search.chosen.settings if best.search and best.search.chosen else {}
    chosen = shared | outline.arms[best.label] | tuned
    run = designer.run_for(chosen)
    return Advice(best.label, reason, _usable(chosen, run), run, is_decided=race.is_decided, findings=race.findings)


def _usable(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """Drops the settings that were meant for other arms, which a run of the choice alone would refuse."""
    return {
        name: value for name, value in settings.items() if name not in run.unused or run.settings.get(name) is not None
    }


def _with_learners(designer: Designer, outline: Outline, selects: list[Any], plain: Run) -> Outline:
    """Random replay, the recipes that can run, and the strategies, each with its learning rate tuned."""
    strategies = _strategies(designer, outline.shared, selects or shortlist(plain))
    arms = {"random": strategies["random"]}
    for label, arm in ({} if selects else _recipes(plain)).items():
        if designer.can_run(outline.shared, [arm], name=str(*arm.values())):
            arms[label] = arm
    arms |= strategies
    runs = {label: designer.run_for(outline.shared, arm, label) for label, arm in arms.items()}
    grids = {label: {"lr": _rates_near(run.spec.lr)} for label, run in runs.items() if "lr" not in run.unused}
    steady = Procedure(metric="steady_accuracy" if plain.target.has_classes else "steady_loss")
    return replace(outline, arms=arms, tune_by_arm=grids, procedure=outline.procedure.over(steady))


def _with_shares(designer: Designer, outline: Outline, selects: list[Any]) -> Outline:
    """For a language model: how much to replay, and whether to choose what, with every arm seeing as many tokens."""
    if outline.shared.keys() & {"replay_share", "replay_batch"}:
        raise ReplayBenchError("recommend chooses how much to replay; compare --sweep replay_share=... tries others")
    first, *smaller = _SHARES
    strategies = _strategies(designer, outline.shared, selects, replay_share=first)
    # A bare "loss at 25%" would read as a figure.
    arms = {f"{'loss:hard' if label == 'loss' else label} at {first:.0%}": arm for label, arm in strategies.items()}
    arms |= {f"random at {share:.0%}" if share else "no replay": {"replay_share": share} for share in smaller}
    return replace(outline, arms=arms, seeds=FEWEST_SEEDS)


def _strategies(designer: Designer, shared: Mapping[str, Any], selects: list[Any], **settings: Any) -> Arms:
    """Random replay, and then each of the strategies once."""
    arms = [{"select": select, **settings} for select in ("random", *selects)]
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
    if without_replay and run.dataset.x.shape[1] > _WIDEST_FOR_LDA:
        without_replay.remove("slda")
    return {**{method: {"method": method} for method in without_replay}, _BEST: {"preset": "best"}}


def _unmeasured(plain: Run, is_language_model: bool) -> tuple[str, dict[str, Any], str]:
    """The choice, its settings and the reason that docs/results.md supports, when nothing may be measured."""
    if plain.dataset.kind == "puzzles":
        return "random", {"select": "random"}, "On our generated puzzles, no policy is shown to beat it."
    if is_language_model:
        return f"random at {plain.spec.replay_share:.0%}", {"select": "random"}, ""
    if plain.spec.encoder and "slda" in _recipes(plain):
        return "slda", {"method": "slda"}, "It replays nothing, and on an encoder's features it often beats replay."
    if _BEST in _recipes(plain):
        return _BEST, {"preset": "best"}, "On MNIST and CIFAR-10 it is far ahead of random replay."
    return "random", {"select": "random"}, ""
