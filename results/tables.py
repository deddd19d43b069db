"""The manual's kinds of table, as Markdown, from the packs in this folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from replaybench.analysis import arms as runs
from replaybench.analysis.inferred_plan import plan_from_results
from replaybench.analysis.measures import METRICS
from replaybench.analysis.packs import SUFFIX, read_pack
from replaybench.analysis.plan import Plan
from replaybench.analysis.statistics import Estimate, holm
from replaybench.analysis.summary import ArmSummary, SectionSummary, summarise
from replaybench.analysis.tables import holm_p, lost_runs
from replaybench.analysis.text import NOTHING, counted, p_value, percent, points, size
from replaybench.experiments.study_file import named_studies, read_study

HERE = Path(__file__).parent
AIM = 0.02  # How near to a published accuracy ours should be.
USUAL = ("accuracy", "forgetting")
WITHOUT_REPLAY = ("finetune", "finetune-batch", "distillation", "ewc")  # Hayes and Kanan's learners.
_FEW_SEEDS = 3  # With so few, each seed's figure says more than an interval.


def pack_of(name: str) -> Path:
    return HERE / f"{name}{SUFFIX}"


@cache
def _study(name: str) -> tuple[Plan, list[SectionSummary]]:
    pack = read_pack(pack_of(name))
    plan = pack.plan or plan_from_results(pack.results)
    return plan, summarise(plan, pack.results)


def section(name: str, number: int = 0) -> SectionSummary:
    return sections(name)[number]


def sections(name: str) -> list[SectionSummary]:
    return _study(name)[1]


def arm(summary: SectionSummary, label: str) -> ArmSummary:
    return {each.label: each for each in summary.arms}[label]


def arms_in(summaries: Sequence[SectionSummary]) -> dict[str, ArmSummary]:
    """Each arm of a study once, as the first section that asks about it has it."""
    return {each.label: each for summary in reversed(summaries) for each in summary.arms}


def beside_paper(summary: SectionSummary, data: str) -> SectionSummary:
    """With the figures that the named studies carry for a data set, whatever our scale.

    An arm that is labelled "NAME, in some variant" gets those of NAME.
    """
    published: dict[str, dict[str, float]] = {}
    for study in map(read_study, named_studies().values()):
        for table in study.section or [study]:
            if (study.settings | table.settings).get("data") == data:
                for label, figures in table.paper.items():
                    published.setdefault(label, {}).update(figures)
    arms = {each.label: replace(each, paper=published.get(each.label.partition(",")[0], {})) for each in summary.arms}
    return replace(summary, arms=list(arms.values()), baseline=summary.baseline and arms[summary.baseline.label])


def papers_differences(summary: SectionSummary) -> dict[str, float]:
    """From the baseline. Papers report no steady metrics, so their final ones stand in."""
    assert summary.baseline is not None
    name = summary.metric.name.removeprefix("steady_")
    return {each.label: each.paper[name] - summary.baseline.paper[name] for each in summary.arms if name in each.paper}


def command(name: str) -> str:
    """The command that made a study, and each scale that its runs record."""
    scales = dict.fromkeys(_scale(summary) for summary in sections(name) if summary.arms[0].runs)
    return "\n".join(["```sh", *scales, _study(name)[0].command, "```"])


def _scale(summary: SectionSummary) -> str:
    kept = summary.arms[0].runs
    tasks, seeds = kept[0]["tasks"], [run["spec"]["seed"] for run in kept]
    train, test = (sum(task[part] for task in tasks) for part in ("train", "test"))
    which = f"seeds {seeds[0]} to {seeds[-1]}" if seeds[1:] else f"seed {seeds[0]}"
    return f"# {counted(len(tasks), 'task')}, {train:,} training and {test:,} test samples; {which}"


def results(summary: SectionSummary, more: Sequence[str] = (), first: str = "Strategy") -> str:
    """Each arm's metrics, its costs, and the arm against the baseline. `more` adds to the usual metrics."""
    arms, baseline, metric = _ranked(summary), summary.baseline, summary.metric
    assert baseline is not None
    columns = _level_columns(summary, list(dict.fromkeys([*USUAL, *more, metric.name])), first)
    columns |= _seed_and_cost_columns(summary)
    if len(baseline.runs) > 1:
        columns[f"Difference in {metric.words}"] = [difference(each) for each in arms]
        columns["Holm p"] = [holm_p(each) if each.comparison else "" for each in arms]
        columns["Verdict"] = [verdict(each) for each in arms]
    return grid(list(columns), zip(*columns.values(), strict=True))


def levels(summaries: Sequence[SectionSummary], metrics: Sequence[str]) -> str:
    """Each arm of a study once, without its comparisons. FLOPs are relative to the first section's baseline."""
    whole = replace(summaries[0], arms=list(arms_in(summaries).values()))
    columns = _level_columns(whole, metrics, "Strategy") | _seed_and_cost_columns(whole)
    return grid(list(columns), zip(*columns.values(), strict=True))


def questions(asked: Iterable[tuple[SectionSummary, Mapping[str, float]]], claim: str = "Paper's") -> str:
    """Each difference is tested twice: against none, and against the one that is claimed for its arm."""
    rows = [row for summary, claimed in asked for row in _answers(summary, claimed)]
    return grid(["Pair", "Metric", "Difference", "Holm p", "Verdict", claim, "Holm p against it"], rows)


def beside_published(figures: Mapping[str, float], measured: ArmSummary, has_aim: bool) -> list[str]:
    """Cells for the published accuracy, ours, its seeds, the gap, and whether that meets the aim."""
    published = " ± ".join(f"{100 * figures[name]:.1f}" for name in ("accuracy", "accuracy_spread") if name in figures)
    if not measured.finished:
        return [published, "diverged" if measured.runs else "not run", "", "", "not run" * has_aim]
    ours = measured.estimates["accuracy"]
    gap, lost = ours.mean - figures["accuracy"], lost_runs(measured)
    seeds = f"{len(measured.finished)} ({lost})" if lost else str(len(measured.finished))
    outcome = ("met" if abs(gap) <= AIM else "**missed**") + " so far" * bool(measured.missing)
    return [published, percent(ours), seeds, f"{100 * gap:+z.1f}", outcome * has_aim]


def controls(summary: SectionSummary) -> str:
    """A row per strategy: its gain, and what is left of that over each control."""
    kinds = list(dict.fromkeys(control.control for control in summary.controls))
    over = {(control.strategy, control.control): points(control.surviving) for control in summary.controls}
    strategies = _ranked(summary)[1:]
    rows = [[f"`{each.label}`", difference(each), *(over[each.label, kind] for kind in kinds)] for each in strategies]
    return grid(["Strategy", "Over random", *(f"Over {kind}" for kind in kinds)], rows)


def contrasts(pairs: Sequence[tuple[ArmSummary, ArmSummary]], metric: str) -> str:
    """Paired differences between arms of one section, as one family of tests."""
    labels = [f"`{first.label}` minus `{second.label}`" for first, second in pairs]
    differences = [paired(first, second, metric) for first, second in pairs]
    corrected = holm([each.p if each else 1.0 for each in differences])
    rows = [
        [label, points(each), p_value(p) if each and each.n > 1 else NOTHING]
        for label, each, p in zip(labels, differences, corrected, strict=True)
    ]
    return grid(["Pair", METRICS[metric].words.capitalize(), "Holm p"], rows)


def paired(first: ArmSummary, second: ArmSummary, metric: str = "accuracy") -> Estimate | None:
    return runs.difference(first, second, metric, runs.shared_seeds(first, second))


def difference(measured: ArmSummary) -> str:
    return points(measured.comparison.difference) if measured.comparison else ""


def verdict(measured: ArmSummary) -> str:
    outcome = measured.comparison.short_verdict if measured.comparison else "baseline"
    if not measured.runs:
        return "not run"
    return f"{outcome} ({lost_runs(measured)})" if lost_runs(measured) else outcome


def flops_over(measured: ArmSummary, baseline: ArmSummary) -> str:
    return f"{_mean(measured, 'flops') / _mean(baseline, 'flops'):.2f}" if measured.finished else NOTHING


def grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([header_line, "|" + "---|" * len(header), *lines])


def _level_columns(summary: SectionSummary, metrics: Sequence[str], first: str) -> dict[str, list[str]]:
    arms = _ranked(summary)
    columns = {first: [f"`{each.label}`" for each in arms]}
    for name in metrics:
        columns[METRICS[name].words.capitalize()] = [percent(each.estimates.get(name)) for each in arms]
        if any(name in each.paper for each in arms):
            columns[f"Paper's {METRICS[name].words}"] = [_published(each, name) for each in arms]
    return columns


def _seed_and_cost_columns(summary: SectionSummary) -> dict[str, list[str]]:
    arms = _ranked(summary)
    columns = {"Seeds": [str(len(each.runs)) for each in arms]}
    if 1 < max(len(each.runs) for each in arms) <= _FEW_SEEDS:
        columns["Accuracy by seed"] = [_by_seed(each) for each in arms]
    columns["Stored"] = [size(_mean(each, "stored_bytes")) if _has(each, "stored_bytes") else NOTHING for each in arms]
    return columns | {"FLOPs": [flops_over(each, arms[0]) for each in arms]}


def _answers(summary: SectionSummary, claimed: Mapping[str, float]) -> Iterator[list[str]]:
    """Arms that have not run get no row, but count in the correction, as they do in a verdict."""
    assert summary.baseline is not None
    found, rivals = summary.differences, [each for each in summary.arms if each.comparison]
    testable = [label for label in claimed if label in found and found[label].n > 1]
    gaps = {label: replace(found[label], mean=found[label].mean - claimed[label]) for label in testable}
    for each, p in zip(rivals, holm([gaps[each.label].p if each.label in gaps else 1 for each in rivals]), strict=True):
        if each.label in found:
            claim = [f"{100 * claimed[each.label]:+.1f}", p_value(p)] if each.label in gaps else ["", ""]
            pair = f"`{each.label}` minus `{summary.baseline.label}`"
            yield [pair, summary.metric.words.capitalize(), difference(each), holm_p(each), verdict(each), *claim]


def _ranked(summary: SectionSummary) -> list[ArmSummary]:
    """The baseline, then the rest from best to worst."""
    return sorted(
        summary.arms,
        key=lambda each: (each.comparison is not None, -summary.metric.sign * _mean(each, summary.metric.name)),
    )


def _by_seed(measured: ArmSummary) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in measured.values("accuracy", sorted(measured.finished)))


def _has(measured: ArmSummary, name: str) -> bool:
    """The first release recorded fewer figures."""
    return measured.estimates.get(name) is not None


def _mean(measured: ArmSummary, name: str) -> float:
    return measured.estimates[name].mean if measured.finished else 0.0


def _published(measured: ArmSummary, name: str) -> str:
    return f"{100 * measured.paper[name]:.1f}" if name in measured.paper else ""
