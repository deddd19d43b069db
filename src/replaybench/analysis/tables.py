"""Summaries as plain text, shared by the terminal, the page and the exports. Nothing here is escaped."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from replaybench.analysis.measures import METRICS, Metric
from replaybench.analysis.summary import ArmSummary, ControlSummary, SectionSummary
from replaybench.analysis.text import (
    NOTHING,
    amount,
    change,
    counted,
    level,
    listed,
    p_value,
    settings_text,
    single,
    size,
)

_WORK = {"replay_batch": "the replay batch", "epochs": "passes over the data", "updates": "updates on each batch"}
_MARKS = {"better": "↑", "worse": "↓", "equal": "≈", "undecided": "?"}


@dataclass(frozen=True)
class Column:
    """`bold` holds row numbers. Where room is short, the columns with the highest `spare` go first."""

    heading: str
    cells: list[str]
    numeric: bool = True
    bold: Collection[int] = ()
    spare: int = 0


@dataclass(frozen=True)
class TextTable:
    """`note` explains the columns."""

    title: str
    columns: list[Column]
    note: str = ""

    @property
    def header(self) -> list[str]:
        return [column.heading for column in self.columns]

    @property
    def rows(self) -> list[list[str]]:
        return [list(row) for row in zip(*(column.cells for column in self.columns), strict=True)]


def table_of(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> TextTable:
    return TextTable(title, [Column(name, [row[at] for row in rows], numeric[at]) for at, name in enumerate(header)])


def section_table(section: SectionSummary, compact: bool = False) -> TextTable:
    """A row per strategy. The compact form leaves out FLOPs and the paper's figures, to fit a terminal."""
    arms, metric = section.arms, section.metric

    def column(heading: str, cell: Callable[[ArmSummary], str], spare: int = 0) -> Column:
        return Column(heading, [cell(arm) for arm in arms], spare=spare)

    columns = [_labels(section), *_levels(section, with_paper=not compact, narrow=compact), *_stored(arms)]
    columns.append(column("Time s", lambda arm: amount(arm.estimates.get("train_s")).partition(" ± ")[0], spare=5))
    columns += [] if compact else _published(arms, "train_s", 1, ",g")
    if not (metric.is_users or compact):
        columns += [column("GFLOPs", _gigaflops), *_published(arms, "flops", 1e-9, ",g")]
    columns.append(column("Seeds", lambda arm: str(len(arm.finished)) if compact else _seeds(arm), spare=3))
    columns.append(column("Worst", _worst, spare=1))
    note = f"Means ± the 95% interval. Worst: the worst seed's {metric.words}."
    note += "".join(f" {shown.note}" for shown in _main_metrics(section).values() if shown.note)
    note += " Stored: what the arm keeps beyond its network." * bool(_stored(arms))
    if section.baseline:
        columns += [column("Difference", _difference), column("Wins", _wins, spare=1), column("Holm p", holm_p, 6)]
        note += f" {_difference_note(section)} Wins: the seeds in which it was ahead."
        note += " Holm p: corrected for the number of arms."
    note += " A bound is there for scale, and is not tested." * any(arm.bound for arm in arms)
    if any(arm.comparison and arm.comparison.seeds_needed for arm in arms):
        note += (
            " ~N seeds: about how many automatic seeds would decide it; adding seeds by hand invites false verdicts."
        )
    if section.baseline or (compact and any(map(lost_runs, arms))):
        verdicts = [_with_lost_runs(_verdict(arm, section), arm) if compact else _verdict(arm, section) for arm in arms]
        words = metric.shortened.words if compact else metric.words
        columns.append(Column(f"Verdict on {words}" if section.baseline else "Runs", verdicts, numeric=False))
    if any(run["spec"].get("engine") == "graph" for arm in arms for run in arm.runs):
        note += " Under the graph engine runs take turns, so their times do not compare; their FLOPs do."
    return TextTable(section.title, [replace(each, bold=()) for each in columns], note + _data_note(section))


def paper_table(section: SectionSummary) -> TextTable:
    """The results as a paper would print them."""
    arms = section.arms
    columns = [_labels(section), *_levels(section, with_paper=True, narrow=True)]
    note = "Means ± the 95% interval, with the best in bold."
    if len(seeds := set(map(_seeds, arms))) > 1:
        columns.append(Column("Seeds", [_seeds(arm) for arm in arms]))
    else:
        note += f" Seeds: {seeds.pop()}."
    if section.baseline:
        heading = f"Verdict on {section.metric.shortened.words}"
        verdicts = [arm.comparison.short_verdict if arm.comparison else _verdict(arm, section) for arm in arms]
        columns += [Column("Difference", [_difference(arm) for arm in arms]), Column(heading, verdicts, False)]
        note += f" {_difference_note(section)} Verdicts are Holm-corrected."
    return TextTable(section.title, columns, note + _data_note(section))


def sweep_table(sections: Sequence[SectionSummary]) -> TextTable | None:
    """A row per arm and a column per value, each with its verdicts."""
    first = sections[0]
    if not first.sweep:
        return None
    labels = list(dict.fromkeys(arm.label for section in sections for arm in section.arms))
    columns = [replace(_labels(first), cells=labels)]
    meanings: dict[str, str] = {}
    for section in sections:
        arms = [next((arm for arm in section.arms if arm.label == label), None) for label in labels]
        comparisons = [arm.comparison if arm else None for arm in arms]
        meanings |= {comparison.outcome: comparison.short_verdict for comparison in comparisons if comparison}
        marks = [_MARKS[comparison.outcome] if comparison else "" for comparison in comparisons]
        columns.append(replace(_level(arms, first.metric), heading=str(section.sweep), spare=0))
        columns.append(Column("", marks, numeric=False))
    note = f"{first.metric.heading}: means ± the 95% interval."
    if first.baseline and meanings:
        key = ", ".join(f"{mark} {meanings[outcome]}" for outcome, mark in _MARKS.items() if outcome in meanings)
        note += f" Against {first.baseline.label}, paired by seed and corrected over the whole table: {key}."
    return TextTable(first.sweep.title, columns, note + _data_note(first))


def tuning_table(section: SectionSummary) -> TextTable | None:
    """A row per arm, with all its trials in one cell. With a row per trial, the choice would be hard to find."""
    searches = {arm.label: arm.search for arm in section.arms if arm.search}
    if not searches:
        return None
    choices, trials = [], []
    for search in searches.values():
        unchosen = "all diverged" if search.is_complete else "not finished"
        choices.append(settings_text(search.chosen.settings) if search.chosen else unchosen)
        found = []
        for trial in search.trials:
            mean = "diverged" if trial.mean is None else single(trial.mean, search.metric)
            count = f" ({trial.done} of {trial.planned} seeds)" * (trial.done < trial.planned)
            found.append(f"{settings_text(trial.settings)}: {mean + count if trial.done else NOTHING}")
        trials.append("; ".join(found))
    columns = [replace(_labels(section), cells=list(searches)), Column("Chosen", choices, numeric=False)]
    columns.append(Column(f"{search.metric.heading} on validation data", trials, numeric=False))
    seeds = counted(search.trials[0].planned, "seed")
    note = f"Means over {seeds} that the comparison does not use." + _loss_note(section)
    return TextTable(f"{section.title}: tuning", columns, note)


def controls_table(
    section: SectionSummary, compact: bool = False, only: Callable[[ControlSummary], bool] = lambda control: True
) -> TextTable | None:
    controls, metric = list(filter(only, section.controls)), section.metric
    if not controls:
        return None
    arms = [row.arm for row in controls]
    details = [
        replace(_level(arms, metric), heading=f"Control {metric.heading.lower()}", bold=()),
        Column("GFLOPs", [_gigaflops(arm) for arm in arms]),
        Column("Seeds", [_seeds(arm) for arm in arms]),
    ]
    columns = [
        Column("Strategy", [row.strategy for row in controls], numeric=False),
        Column("Control", [row.control for row in controls], numeric=False),
        *([] if compact else details),
        Column("Gain", [change(row.gain, metric) for row in controls]),
        Column("Over control", [change(row.surviving, metric) for row in controls]),
        Column("Survives", [NOTHING if row.share is None else f"{row.share:z.0%}" for row in controls]),
        Column("Finding", [_with_lost_runs(c.finding, c.arm) if compact else c.finding for c in controls], False),
    ]
    note = (
        f"Gain: the strategy's lead over the baseline. Over control: its lead over the control. Both are {metric.unit},"
        " paired by seed, ± the uncorrected 95% interval. Survives: the second as a share of the first, for an"
        " established gain."
    )
    return TextTable(f"{section.title}: controls", columns, note)


def metrics_table(section: SectionSummary) -> TextTable | None:
    """The metrics that `section_table` has no room for."""
    others = [metric for name, metric in _measured(section).items() if name not in _main_metrics(section)]
    if not others:
        return None
    columns = [_labels(section), *(_level(section.arms, metric, ranked=not metric.is_users) for metric in others)]
    return TextTable(f"{section.title}: other metrics", columns, "Means ± the 95% interval." + _loss_note(section))


def lost_runs(arm: ArmSummary) -> str:
    counts = {"diverged": len(arm.diverged), "missing": arm.missing}
    return ", ".join(f"{count} {fate}" for fate, count in counts.items() if count)


def holm_p(arm: ArmSummary) -> str:
    if not arm.comparison or not arm.comparison.difference or arm.comparison.difference.n < 2:
        return NOTHING
    return p_value(arm.comparison.holm_p)


def _measured(section: SectionSummary) -> Mapping[str, Metric]:
    if not section.metric.is_users:
        return {name: METRICS[name] for name in METRICS if any(name in arm.estimates for arm in section.arms)}
    names = (name for arm in section.arms for run in arm.finished.values() for name in run["metrics"])
    return {name: Metric(name, name, kind="user") for name in names}


def _main_metrics(section: SectionSummary) -> dict[str, Metric]:
    published = [] if section.metric.is_users else [name for arm in section.arms for name in arm.paper]
    main = {name: metric for name, metric in _measured(section).items() if metric.in_main_table or name in published}
    return main | {section.metric.name: section.metric}


def _labels(section: SectionSummary) -> Column:
    return Column("Arm" if section.metric.is_users else "Strategy", [arm.label for arm in section.arms], numeric=False)


def _levels(section: SectionSummary, with_paper: bool, narrow: bool) -> list[Column]:
    columns = []
    for name, metric in _main_metrics(section).items():
        column = _level(section.arms, metric.shortened if narrow else metric)
        columns.append(replace(column, spare=0 if metric == section.metric else metric.spare))
        columns += _published(section.arms, name, metric.scale, ".1f" if metric.is_share else "g") if with_paper else []
    return columns


def _level(arms: Sequence[ArmSummary | None], metric: Metric, ranked: bool = True) -> Column:
    """The best mean is in bold, with any that print alike.

    A bound is never in bold. Nor is an arm with diverged or missing runs, since those may have been its worst.
    """
    found = [arm.estimates.get(metric.name) if arm else None for arm in arms]
    rivals = [row for row, arm in enumerate(arms) if arm and found[row] and not arm.bound]
    whole = [row for row in rivals if (arm := arms[row]) and not lost_runs(arm)]
    means = {row: estimate.mean for row in whole if (estimate := found[row])}
    best = max(means.values(), key=lambda mean: metric.sign * mean, default=0)
    bold = [row for row, mean in means.items() if single(mean, metric) == single(best, metric)]
    cells = [level(estimate, metric) for estimate in found]
    return Column(metric.heading, cells, bold=bold if ranked and len(rivals) > 1 else ())


def _stored(arms: Sequence[ArmSummary]) -> list[Column]:
    found = [arm.estimates.get("stored_bytes") for arm in arms]
    cells = [size(estimate.mean) if estimate else NOTHING for estimate in found]
    return [Column("Stored", cells, spare=3)] if any(found) else []


def _published(arms: Sequence[ArmSummary], name: str, scale: float, style: str) -> list[Column]:
    cells = [format(arm.paper[name] * scale, style) if name in arm.paper else NOTHING for arm in arms]
    return [Column("Paper", cells)] if any(name in arm.paper for arm in arms) else []


def _difference_note(section: SectionSummary) -> str:
    assert section.baseline
    metric = section.metric
    what = (
        f"{metric.unit} above {section.baseline.label}"
        if metric.is_share
        else f"the arm minus {section.baseline.label}"
    )
    return (
        f"Difference: {what}, paired by seed{'' if metric.higher_is_better or metric.is_loss else '; lower is better'}."
    )


def _data_note(section: SectionSummary) -> str:
    return _loss_note(section) + _work_note(section) + " Measured on validation data." * section.on_validation


def _work_note(section: SectionSummary) -> str:
    """Says where arms do unequal work, since more replay or more passes may be the real cause of a difference."""
    specs = {arm.label: arm.runs[0]["spec"] for arm in section.arms if arm.runs and not arm.bound}
    differences = []
    for setting, words in _WORK.items() if not section.metric.is_users else ():
        by_value: dict[object, list[str]] = {}
        for label, spec in specs.items():
            if (value := spec.get(setting)) is not None:
                stops_early = setting == "epochs" and spec.get("patience") not in (None, "off")
                by_value.setdefault(f"up to {value}" if stops_early else value, []).append(label)
        if len(by_value) > 1:
            values = "; ".join(f"{value} for {listed(labels)}" for value, labels in by_value.items())
            differences.append(f" Arms differ in {words}: {values}.")
    return "".join(differences)


def _loss_note(section: SectionSummary) -> str:
    return f" The measure is held-out {section.loss_words}, so lower is better." if section.loss_words else ""


def _gigaflops(arm: ArmSummary) -> str:
    # Most strategies do the same work for every seed, and an interval of zero is only clutter.
    mean, _, margin = amount(arm.estimates.get("flops"), 1e-9).partition(" ± ")
    return f"{mean} ± {margin}" if margin.strip("0.") else mean


def _verdict(arm: ArmSummary, section: SectionSummary) -> str:
    if not (arm.runs or arm.missing):
        return "not run"
    return arm.comparison.verdict if arm.comparison else "bound" if arm.bound else "baseline" * bool(section.baseline)


def _with_lost_runs(verdict: str, arm: ArmSummary) -> str:
    """Adds the counts of lost runs, which a compact table shows nowhere else. They replace a reason that says less."""
    lost = lost_runs(arm)
    if not lost or not verdict:
        return verdict or lost
    reason = verdict.partition(": ")[2].removeprefix("control ")
    return f"undecided: {lost}" if reason in ("diverged", "incomplete", "no paired runs") else f"{verdict} ({lost})"


def _seeds(arm: ArmSummary) -> str:
    return f"{len(arm.finished)} ({lost_runs(arm)})" if lost_runs(arm) else str(len(arm.finished))


def _worst(arm: ArmSummary) -> str:
    return NOTHING if arm.worst is None else "! " * bool(arm.outliers) + single(arm.worst, arm.metric)


def _wins(arm: ArmSummary) -> str:
    comparison = arm.comparison
    return f"{comparison.wins}/{comparison.difference.n}" if comparison and comparison.difference else NOTHING


def _difference(arm: ArmSummary) -> str:
    return change(arm.comparison.difference if arm.comparison else None, arm.metric)
