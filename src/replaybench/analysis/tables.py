"""Summaries as plain text, shared by the terminal, the page and the exports. Nothing here is escaped."""

from collections.abc import Callable
from dataclasses import dataclass

from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import NOTHING, amount, p_value, percent, points

# Shown in percent, in this order.
METRICS = {
    "accuracy": "Accuracy",
    "forgetting": "Forgetting",
    "omega": "Omega",
    "average_accuracy": "Average accuracy",
    "anytime_accuracy": "Anytime accuracy",
    "worst_case_accuracy": "Worst-case accuracy",
    "backward_transfer": "Backward transfer",
    "forward_transfer": "Forward transfer",
}

_Column = tuple[str, Callable[[ArmSummary], str]]


@dataclass(frozen=True)
class Table:
    """`numeric` says, for each column, whether to align it right. `note` explains the columns."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    note: str = ""


def section_table(section: SectionSummary, compact: bool = False) -> Table:
    """A row per strategy. The compact form leaves out FLOPs and the paper's figures, to fit a terminal."""
    published = [] if compact else list(dict.fromkeys(name for arm in section.arms for name in arm.paper))
    omega = ["omega"] if any("omega" in arm.estimates for arm in section.arms) else []
    columns = []
    for name in dict.fromkeys(["accuracy", "forgetting", *omega, *(n for n in published if n != "train_s"), "train_s"]):
        columns += [_measured(name), _published(name)] if name in published else [_measured(name)]
    if not compact:
        columns += [("GFLOPs", _gigaflops), ("Seeds", _seeds)]
    note = "Means over finished seeds ± the 95% interval."
    if published:
        note += " Paper: the published figure for the column to its left."
    if section.baseline:
        columns += [("Difference", _difference), ("Holm p", holm_p)]
        note += (
            f" Difference: points of accuracy above {section.baseline.label}, paired by seed."
            " ~N seeds: about how many in all would decide it."
        )
    if section.on_validation:
        note += " Measured on validation data."
    header = ["Strategy", *(name for name, _ in columns)]
    rows = [[arm.label, *(cell(arm) for _, cell in columns)] for arm in section.arms]
    numeric = [False] + [True] * len(columns)
    if section.baseline or (compact and any(lost_runs(arm) for arm in section.arms)):
        header.append("Verdict" if section.baseline else "Runs")
        numeric.append(False)
        for row, arm in zip(rows, section.arms, strict=True):
            verdict = arm.comparison.verdict if arm.comparison else "baseline" if section.baseline else ""
            row.append(_with_lost_runs(verdict, arm) if compact else verdict)
    return Table(section.title, header, rows, numeric, note)


def controls_table(section: SectionSummary, compact: bool = False) -> Table | None:
    if not section.controls:
        return None
    header = ["Strategy", "Control", "Control accuracy %", "GFLOPs", "Seeds", "Gain", "Over control", "Survives"]
    rows = []
    for control in section.controls:
        rows.append(
            [
                control.strategy,
                control.control,
                percent(control.arm.estimates.get("accuracy")),
                _gigaflops(control.arm),
                _seeds(control.arm),
                points(control.gain),
                points(control.surviving),
                NOTHING if control.share is None else f"{control.share:z.0%}",
                _with_lost_runs(control.finding, control.arm) if compact else control.finding,
            ]
        )
    header, numeric = [*header, "Finding"], [False, False] + [True] * 6 + [False]
    if compact:
        header, numeric = header[:2] + header[5:], numeric[:2] + numeric[5:]
        rows = [row[:2] + row[5:] for row in rows]
    note = (
        "Gain: strategy minus baseline. Over control: strategy minus control. Both are points of accuracy, paired by"
        " seed, ± the uncorrected 95% interval. Survives: the second as a share of the first, for an established gain."
    )
    return Table(f"{section.title}: controls", header, rows, numeric, note)


def metrics_table(section: SectionSummary) -> Table | None:
    """The metrics that `section_table` has no room for."""
    names = [name for name in list(METRICS)[3:] if any(name in arm.estimates for arm in section.arms)]
    if not names:
        return None
    header = ["Strategy", *(f"{METRICS[name]} %" for name in names)]
    rows = [[arm.label, *(percent(arm.estimates.get(name)) for name in names)] for arm in section.arms]
    note = "Means over finished seeds ± the 95% interval."
    return Table(f"{section.title}: other metrics", header, rows, [False] + [True] * len(names), note)


def lost_runs(arm: ArmSummary) -> str:
    counts = {"diverged": len(arm.diverged), "missing": arm.missing}
    return ", ".join(f"{count} {fate}" for fate, count in counts.items() if count)


def _measured(name: str) -> _Column:
    if name in METRICS:
        return f"{METRICS[name]} %", lambda arm: percent(arm.estimates.get(name))
    return "Time s" if name == "train_s" else name, lambda arm: amount(arm.estimates.get(name))


def _published(name: str) -> _Column:
    scale, style = (100, ".1f") if name in METRICS else (1, ",g")
    return "Paper", lambda arm: format(arm.paper[name] * scale, style) if name in arm.paper else NOTHING


def _gigaflops(arm: ArmSummary) -> str:
    # Most strategies do the same work for every seed, and an interval of zero is only clutter.
    mean, _, margin = amount(arm.estimates.get("flops"), 1e-9).partition(" ± ")
    return f"{mean} ± {margin}" if margin.strip("0.") else mean


def _with_lost_runs(verdict: str, arm: ArmSummary) -> str:
    """For a table without a Seeds column. The counts replace a reason that only repeats them."""
    lost = lost_runs(arm)
    if not lost or not verdict:
        return verdict or lost
    repeats = verdict.partition(": ")[2] in ("diverged", "incomplete", "control diverged", "control incomplete")
    return f"undecided: {lost}" if repeats else f"{verdict} ({lost})"


def _seeds(arm: ArmSummary) -> str:
    return f"{len(arm.finished)} ({lost_runs(arm)})" if lost_runs(arm) else str(len(arm.finished))


def _difference(arm: ArmSummary) -> str:
    return points(arm.comparison.difference if arm.comparison else None)


def holm_p(arm: ArmSummary) -> str:
    if not arm.comparison or not arm.comparison.difference or arm.comparison.difference.n < 2:
        return NOTHING
    return p_value(arm.comparison.holm_p)
