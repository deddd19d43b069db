"""`recommend` for a language model: how much to replay, and whether to choose what, at equal tokens."""

from collections.abc import Mapping
from typing import Any

from replaybench.analysis.statistics import FEWEST_SEEDS
from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import change, counted
from replaybench.errors import ReplayBenchError
from replaybench.experiments.advice import Advice, usable
from replaybench.experiments.comparison import numbered_label
from replaybench.experiments.design import ArmDesign, Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import Watch
from replaybench.experiments.procedure import Procedure
from replaybench.experiments.race import run_race
from replaybench.running.execution import Execution

SHARES = (0.25, 0.05, 0.01, 0.0)  # Random replay at the first is the baseline, and strategies replay as much.
_SELECTS = ["loss:hard"]

Arms = Mapping[str, dict[str, Any]]


def recommend_share(
    designer: Designer,
    shared: dict[str, Any],
    selects: list[Any],
    procedure: Procedure,
    deadline: float,
    first_seed: int,
    execution: Execution,
    command: str,
    watch: Watch | None,
) -> Advice:
    if shared.keys() & {"replay_share", "replay_batch"}:
        raise ReplayBenchError("recommend chooses how much to replay; compare --sweep replay_share=... tries others")
    arms = _arms(designer, shared, selects or _SELECTS)
    settings = {**shared, "evaluate_on": "validation"}
    designs = [ArmDesign(label, designer.run_for(settings, arm, label)) for label, arm in arms.items()]
    name, baseline = designs[0].run.dataset.name, designs[0].label
    section = designer.section(name, FEWEST_SEEDS, designs, baseline, settings, False, False, procedure, first_seed)
    design = Design(f"How much to replay on {name}", "", [section])
    designer.check(design.first_runs(), runs_here=execution.dask is None)
    race = run_race(design, deadline, execution, command, watch)
    shares = {label: arm["replay_share"] for label, arm in arms.items()}
    label, reason = verdict(race.section, shares) if race.is_decided else (baseline, race.what_is_lacking)
    run = designer.run_for(shared, arms[label])
    return Advice(label, reason, usable(shared | arms[label], run), run, race.is_decided, race.findings)


def verdict(section: SectionSummary, shares: Mapping[str, float]) -> tuple[str, str]:
    """The label of the arm to use, and why. `shares` holds each arm's."""
    metric, baseline, differences = section.metric, section.baseline, section.differences
    assert baseline
    if baseline.diverged and not baseline.finished:
        raise ReplayBenchError("random replay diverged; give a lower lr")
    strategies = [arm for arm in section.arms if arm.comparison and shares[arm.label] == shares[baseline.label]]
    others = [arm for arm in section.arms if arm.comparison and shares[arm.label] != shares[baseline.label]]
    eligible = [arm for arm in others if not arm.diverged]
    eligible += [arm for arm in strategies if arm.comparison and arm.comparison.outcome == "better"]
    above = {baseline.label: 0.0} | {arm.label: differences[arm.label].mean for arm in eligible}
    assert others[0].comparison
    within = others[0].comparison.within
    close = [label for label in above if above[label] <= min(above.values()) + within]
    seeds = counted(min((differences[arm.label].n for arm in eligible), default=len(baseline.finished)), "seed")
    rule = (
        f"It is the smallest share whose mean {metric.words} is within {within:g} of the least, on validation data "
        f"({seeds}); the rule goes by means, and the table says which differences are established."
    )
    choice = min(close, key=lambda label: (shares[label], above[label]))
    return choice, " ".join([rule, *(_on_selection(arm, section) for arm in strategies)])


def _on_selection(arm: ArmSummary, section: SectionSummary) -> str:
    assert arm.comparison
    if not (difference := arm.comparison.difference):
        return f"Selection was not measured: {arm.label} has no paired runs."
    finding = {"better": "beats", "undecided": "is not shown to beat"}.get(arm.comparison.outcome, "does not beat")
    return (
        f"Selection {finding} random: {arm.label} changes {section.metric.words} by "
        f"{change(difference, section.metric)} over {counted(difference.n, 'seed')} ({arm.comparison.short_verdict})."
    )


def _arms(designer: Designer, shared: Mapping[str, Any], selects: list[Any]) -> Arms:
    """By label: the baseline, the strategies, and the other shares."""
    first, *rest = SHARES
    own = [{"select": select, "replay_share": first} for select in ("random", *selects)]
    runs = [designer.run_for(shared, arm) for arm in own]
    # A bare "loss at 25%" would read as a figure.
    labels = ["loss:hard" if run.spec.select == "loss" else numbered_label(run, runs) for run in runs]
    arms = {f"{label} at {first:.0%}": arm for label, arm in zip(labels, own, strict=True)}
    if len(arms) < 2:
        raise ReplayBenchError("select needs a strategy other than random")
    return arms | {f"random at {share:.0%}" if share else "no replay": {"replay_share": share} for share in rest}
