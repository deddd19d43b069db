"""Summaries as plain text, shared by the terminal, the page and the exports. Nothing here is escaped."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from replaybench.analysis.measures import METRICS, Metric
from replaybench.analysis.summary import ArmSummary, SectionSummary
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
_CONTROLS = {
    "placebo": "The placebo control does all of the strategy's scoring, and then picks at random.",
    "class-matched": "The class-matched control replays random items of the classes that the strategy chose.",
    "compute-matched": "The compute-matched control is random replay that spends as many FLOPs as the strategy.",
}
_STORED = "Stored is the size of what the arm keeps besides its network, such as its buffer."
_WINS = "Wins counts the seeds in which the arm was ahead of the baseline."
_HOLM = "Holm p is the difference's p-value, corrected for the number of arms that are tested."
_SEEDS_NEEDED = (
    "~N seeds is about how many seeds would decide it. Get them with --seeds auto, "
    "since adding seeds by hand invites false verdicts."
)


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = True
    bold: Collection[int] = ()  # Row numbers.
    spare: int = 0  # A narrow terminal drops the columns with the highest number first, and never one with 0.
    notes: Sequence[str] = ()  # Sentences that explain the column.


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: list[Column]
    notes: Sequence[str] = ()  # Sentences about the table as a whole.

    @property
    def header(self) -> list[str]:
        return [column.heading for column in self.columns]

    @property
    def rows(self) -> list[list[str]]:
        return [list(row) for row in zip(*(column.cells for column in self.columns), strict=True)]

    @property
    def legend(self) -> list[str]:
        """The columns' notes, each once."""
        return list(dict.fromkeys(note for column in self.columns for note in column.notes if note))


def table_of(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> TextTable:
    """An untitled table. `numeric` holds the positions of the columns that are set to the right."""
    return TextTable("", [Column(name, [row[at] for row in rows], at in numeric) for at, name in enumerate(header)])


def section_table(section: SectionSummary, compact: bool = False) -> TextTable:
    """A row for each arm. The compact form leaves out FLOPs and published figures, to fit a terminal."""
    arms, metric = section.arms, section.metric
    columns = [_labels(section), *_levels(section, with_paper=not compact, narrow=compact), *_stored(arms)]
    seconds = [amount(arm.estimates.get("train_s")) for arm in arms]
    columns.append(Column("Seconds", seconds, spare=5, notes=["Seconds is the time that one run trains for."]))
    if not compact:
        columns += _published(arms, "train_s", 1, ",g")
        columns += [] if metric.is_users else [_gigaflops(arms), *_published(arms, "flops", 1e-9, ",g")]
    columns.append(Column("Seeds", [str(len(arm.finished)) if compact else _seeds(arm) for arm in arms], spare=3))
    worst = f"Worst is the {metric.words} of the arm's worst seed. A ! marks a run that fell far behind the others."
    columns.append(Column("Worst", [_worst(arm) for arm in arms], spare=1, notes=[worst]))
    if section.baseline:
        columns.append(_differences(section, section.baseline))
        columns.append(Column("Wins", [_wins(arm) for arm in arms], spare=1, notes=[_WINS]))
        columns.append(Column("Holm p", [holm_p(arm) for arm in arms], spare=6, notes=[_HOLM]))
    if section.baseline or (compact and any(map(lost_runs, arms))):
        columns.append(_verdicts(section, compact))
    notes = _notes_on_runs(section)
    if any(run["spec"].get("engine") == "graph" for arm in arms for run in arm.runs):
        notes.append("Under the graph engine runs take turns, so compare their FLOPs and not their times.")
    return TextTable(section.title, [replace(column, bold=()) for column in columns], notes)


def paper_table(section: SectionSummary, with_sd: bool = False) -> TextTable:
    """The results as a paper would print them."""
    arms = section.arms
    columns = [_labels(section), *_levels(section, with_paper=True, narrow=True, with_sd=with_sd)]
    notes = ["The best mean is in bold."]
    if len(seeds := set(map(_seeds, arms))) > 1:
        columns.append(Column("Seeds", [_seeds(arm) for arm in arms]))
    else:
        notes.append(f"The number of seeds is {seeds.pop()}.")
    if section.baseline:
        heading = f"Verdict on {section.metric.shortened.words}"
        verdicts = [arm.comparison.short_verdict if arm.comparison else verdict_of(arm, section) for arm in arms]
        columns += [_differences(section, section.baseline), Column(heading, verdicts, numeric=False)]
        notes.append("Verdicts are corrected for the number of arms by Holm's method.")
    return TextTable(section.title, columns, notes + _notes_on_runs(section))


def sweep_table(sections: Sequence[SectionSummary], for_paper: bool = False, with_sd: bool = False) -> TextTable | None:
    """A row for each arm and a column for each value, with a mark for each verdict."""
    first = sections[0]
    if not first.sweep:
        return None
    marks = _MARKS | {"undecided": ""} if for_paper else _MARKS  # In print, a question mark looks like a fault.
    labels = list(dict.fromkeys(arm.label for section in sections for arm in section.arms))
    columns = [replace(_labels(first), cells=labels)]
    meanings: dict[str, str] = {}
    for section in sections:
        arms = [next((arm for arm in section.arms if arm.label == label), None) for label in labels]
        comparisons = [arm.comparison if arm else None for arm in arms]
        meanings |= {comparison.outcome: comparison.short_verdict for comparison in comparisons if comparison}
        columns.append(replace(_level(arms, first.metric, with_sd), heading=str(section.sweep)))
        columns.append(Column("", [marks[each.outcome] if each else "" for each in comparisons], numeric=False))
    notes = [f"The table shows {first.metric.words}{', in percent' * first.metric.is_share}."]
    if baseline := next((section.baseline for section in sections if section.baseline and meanings), None):
        key = (f"{mark or 'no mark'} means {meanings[name]}" for name, mark in marks.items() if name in meanings)
        notes.append(f"Each arm is compared with {baseline.label}, seed by seed: {', '.join(key)}.")
        notes.append("These verdicts are corrected for the number of comparisons in the whole table.")
    return TextTable(first.sweep.title, columns, notes + _notes_on_runs(first))


def tuning_table(section: SectionSummary) -> TextTable | None:
    """A row for each arm, with all its trials in one cell. With a row for each trial, the choice would be lost."""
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
    columns = [
        replace(_labels(section), cells=list(searches)),
        Column("Chosen", choices, numeric=False),
        Column(f"{search.metric.heading} on validation data", trials, numeric=False, notes=[search.metric.definition]),
    ]
    seeds = counted(search.trials[0].planned, "seed")
    note = f"Each value was tried with {seeds} that the comparison does not use, and the best mean was chosen."
    return TextTable(f"{section.title}: tuning", columns, [note, *_loss_note(section)])


def controls_table(section: SectionSummary, compact: bool = False) -> TextTable | None:
    controls, metric = section.controls, section.metric
    if not controls:
        return None
    arms = [row.arm for row in controls]
    details = [
        replace(_level(arms, metric), heading=f"Control {metric.heading.lower()}", bold=()),
        _gigaflops(arms),
        Column("Seeds", [_seeds(arm) for arm in arms]),
    ]
    findings = [_with_lost_runs(row.finding, row.arm) if compact else row.finding for row in controls]
    explained = [_CONTROLS[row.control] for row in controls if row.control in _CONTROLS]
    columns = [
        Column("Strategy", [row.strategy for row in controls], numeric=False),
        Column("Control", [row.control for row in controls], numeric=False, notes=explained),
        *([] if compact else details),
        Column("Gain", [change(row.gain, metric) for row in controls]),
        Column("Over control", [change(row.surviving, metric) for row in controls]),
        Column("Survives", [NOTHING if row.share is None else f"{row.share:z.0%}" for row in controls]),
        Column("Finding", findings, numeric=False),
    ]
    notes = [
        "Gain is the strategy's lead over the baseline, and Over control is its lead over the control.",
        f"Both are measured {'in ' * metric.is_share}{metric.unit}, seed by seed, ± an uncorrected 95% interval.",
        "Survives is the second as a share of the first. It is given only where the strategy is shown to be better.",
    ]
    return TextTable(f"{section.title}: controls", columns, notes)


def metrics_table(section: SectionSummary, with_sd: bool = False) -> TextTable | None:
    """The metrics that `section_table` has no room for."""
    others = [metric for name, metric in _measured(section).items() if name not in _main_metrics(section)]
    columns = [_level(section.arms, metric, with_sd) for metric in others]
    if section.metric.is_users:  # Nothing says whether more or less of these is better.
        columns = [replace(column, bold=()) for column in columns]
    title = f"{section.title}: other metrics"
    return TextTable(title, [_labels(section), *columns], _loss_note(section)) if columns else None


def verdict_of(arm: ArmSummary, section: SectionSummary) -> str:
    if not (arm.runs or arm.missing):
        return "not run"
    if arm.comparison:
        return arm.comparison.verdict
    return "baseline" if arm is section.baseline else "bound" if arm.bound else ""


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


def _levels(section: SectionSummary, with_paper: bool, narrow: bool, with_sd: bool = False) -> list[Column]:
    columns = []
    for name, metric in _main_metrics(section).items():
        heading = metric.shortened.heading if narrow else metric.heading
        spare = 0 if metric == section.metric else metric.spare
        columns.append(replace(_level(section.arms, metric, with_sd), heading=heading, spare=spare))
        columns += _published(section.arms, name, metric.scale, ".1f" if metric.is_share else "g") if with_paper else []
    return columns


def _level(arms: Sequence[ArmSummary | None], metric: Metric, with_sd: bool = False) -> Column:
    """The best mean is in bold, with any that print alike.

    A bound is never in bold. Nor is an arm with diverged or missing runs, since those may have been its worst.
    """
    found = [arm.estimates.get(metric.name) if arm else None for arm in arms]
    rivals = [row for row, arm in enumerate(arms) if arm and found[row] and not arm.bound]
    whole = [row for row in rivals if (arm := arms[row]) and not lost_runs(arm)]
    means = {row: estimate.mean for row in whole if (estimate := found[row])}
    best = max(means.values(), key=lambda mean: metric.sign * mean, default=0)
    bold = [row for row, mean in means.items() if single(mean, metric) == single(best, metric)]
    cells = [level(estimate, metric, with_sd) for estimate in found]
    spread = "the standard deviation over those seeds" if with_sd else "its 95% interval"
    notes = [f"Each row is one arm, run with each of its seeds. A figure is the mean ± {spread}.", metric.definition]
    return Column(metric.heading, cells, bold=bold if len(rivals) > 1 else (), notes=notes)


def _stored(arms: Sequence[ArmSummary]) -> list[Column]:
    found = [arm.estimates.get("stored_bytes") for arm in arms]
    cells = [size(estimate.mean) if estimate else NOTHING for estimate in found]
    return [Column("Stored", cells, spare=3, notes=[_STORED])] if any(found) else []


def _gigaflops(arms: Sequence[ArmSummary]) -> Column:
    return Column("GFLOPs", [amount(arm.estimates.get("flops"), 1e-9) for arm in arms])


def _published(arms: Sequence[ArmSummary], name: str, scale: float, style: str) -> list[Column]:
    cells = [format(arm.paper[name] * scale, style) if name in arm.paper else NOTHING for arm in arms]
    spreads = [arm.paper.get(f"{name}_spread") for arm in arms]
    cells = [
        f"{cell} ± {spread * scale:{style}}" if spread else cell for cell, spread in zip(cells, spreads, strict=True)
    ]
    note = "Paper is the published figure for the column to its left" + ", ± its own spread" * any(spreads) + "."
    return [Column("Paper", cells, notes=[note])] if any(name in arm.paper for arm in arms) else []


def _differences(section: SectionSummary, baseline: ArmSummary) -> Column:
    metric = section.metric
    cells = [change(section.differences.get(arm.label), metric) for arm in section.arms]
    note = (
        f"Difference is the arm's {metric.words} minus that of {baseline.label} with the same seed, ± its 95% interval."
    )
    return Column("Difference", cells, notes=[note + " Lower is better." * (not metric.higher_is_better)])


def _verdicts(section: SectionSummary, compact: bool) -> Column:
    cells = [verdict_of(arm, section) for arm in section.arms]
    notes = ["A bound is there for scale, and is not tested."] if "bound" in cells else []
    if any(arm.comparison and arm.comparison.seeds_needed for arm in section.arms):
        notes.append(_SEEDS_NEEDED)
    if compact:
        cells = list(map(_with_lost_runs, cells, section.arms))
    words = section.metric.shortened.words if compact else section.metric.words
    return Column(f"Verdict on {words}" if section.baseline else "Runs", cells, numeric=False, notes=notes)


def _notes_on_runs(section: SectionSummary) -> list[str]:
    on_validation = ["Measured on validation data."] if section.on_validation else []
    return [*_loss_note(section), *_unequal_work(section), *on_validation]


def _unequal_work(section: SectionSummary) -> list[str]:
    """Says where arms do unequal work, since more replay or more passes may be the real cause of a difference."""
    specs = {arm.label: arm.runs[0]["spec"] for arm in section.arms if arm.runs and not arm.bound}
    sentences = []
    for setting, words in _WORK.items() if not section.metric.is_users else ():
        by_value: dict[object, list[str]] = {}
        for label, spec in specs.items():
            if (value := spec.get(setting)) is not None:
                stops_early = setting == "epochs" and spec.get("patience") not in (None, "off")
                by_value.setdefault(f"up to {value}" if stops_early else value, []).append(label)
        if len(by_value) > 1:
            values = "; ".join(f"{value} for {listed(labels)}" for value, labels in by_value.items())
            sentences.append(f"Arms differ in {words}: {values}.")
    return sentences


def _loss_note(section: SectionSummary) -> list[str]:
    return [f"The measure is held-out {section.loss_words}, so lower is better."] if section.loss_words else []


def _with_lost_runs(verdict: str, arm: ArmSummary) -> str:
    """A compact table has no other place for the counts of lost runs, so they go beside the verdict."""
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
