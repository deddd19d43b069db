"""Tables as files: Markdown and LaTeX as they are shown, CSV with the unrounded numbers."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from replaybench.analysis.arms import learning_curve, replay_shares, unlike_hardware
from replaybench.analysis.measures import METRICS
from replaybench.analysis.results import Result, flat_record, is_judged
from replaybench.analysis.statistics import Estimate
from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.tables import Column, TextTable, verdict_of
from replaybench.analysis.text import printable

Record = dict[str, Any]

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # At the start of a row, LaTeX would read these as arguments of the line break before them.
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        "≈": r"$\approx$",
    }
)


def as_markdown(table: TextTable) -> str:
    def cells(column: Column) -> list[str]:
        body = [f"**{_markdown(c)}**" if row in column.bold else _markdown(c) for row, c in enumerate(column.cells)]
        return [_markdown(column.heading), "---:" if column.numeric else ":---", *body]

    lines = (f"| {' | '.join(line)} |" for line in zip(*map(cells, table.columns), strict=True))
    notes = (f"- {_markdown(note)}" for note in (*table.legend, *table.notes))
    return "\n".join([f"### {_markdown(table.title)}", "", *lines, "", *notes, ""])


def as_latex(table: TextTable) -> str:
    def cells(column: Column) -> list[str]:
        body = [re.sub(r"^-(?=\d)", "$-$", _latex(c)) if column.numeric else _latex(c) for c in column.cells]
        return [
            _latex(column.heading),
            *(rf"\textbf{{{c}}}" if row in column.bold else c for row, c in enumerate(body)),
        ]

    # A column without a heading holds marks, which stay close to their numbers.
    layout = "".join("r" if column.numeric else "l" if column.heading else r"@{\,}l" for column in table.columns)
    header, *rows = (" & ".join(line) + r" \\" for line in zip(*map(cells, table.columns), strict=True))
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. For the caption:",
            "% " + _latex(" ".join([f"{table.title}.", *table.legend, *table.notes])),
            rf"\begin{{tabular}}{{{layout}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for record in records for column in record))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)
    return text.getvalue()


def run_records(runs: Iterable[Result]) -> list[Record]:
    return [flat_record(run) | ({} if is_judged(run) else _forms(run["metrics"])) for run in runs]


def arm_records(section: SectionSummary) -> list[Record]:
    records = []
    for arm in section.arms:
        record = {"strategy": arm.label, **_counts(arm), "verdict_on": section.metric.name, "worst": arm.worst}
        record["outlier_seeds"] = " ".join(map(str, arm.outliers))
        if arm.search and arm.search.chosen:
            record |= {f"tuned_{name}": value for name, value in arm.search.chosen.settings.items()}
        if section.baseline:
            record |= {"baseline": section.baseline.label, "verdict": verdict_of(arm, section), **_comparison(arm)}
            record["mixed_hardware"] = bool(unlike_hardware(arm, section.baseline))
        for name, value in arm.estimates.items():
            # The prefix keeps a user's metric from overwriting another column, such as p.
            record |= _interval(f"mean_{name}" if section.metric.is_users else name, value)
        record |= {} if section.metric.is_users else _forms(arm.estimates)
        records.append(record | {f"paper_{name}": value for name, value in arm.paper.items()})
    return records


def sweep_records(sections: Sequence[SectionSummary]) -> list[Record]:
    return [
        {section.sweep.setting: section.sweep.value} | arm
        for section in sections
        if section.sweep
        for arm in arm_records(section)
    ]


def control_records(section: SectionSummary) -> list[Record]:
    return [
        {
            "strategy": control.strategy,
            "control": control.control,
            **_counts(control.arm),
            **_interval(f"control_{section.metric.name}", control.arm.estimates.get(section.metric.name)),
            **_interval("control_flops", control.arm.estimates.get("flops")),
            "pairs": control.surviving.n if control.surviving else 0,
            **_interval("gain", control.gain),
            **_interval("over_control", control.surviving),
            "survives": control.share,
            "finding": control.finding,
            **_forms([section.metric.name]),
        }
        for control in section.controls
    ]


def curve_records(section: SectionSummary) -> list[Record]:
    name = "loss" if section.metric.is_loss else "accuracy"
    return [
        {"strategy": arm.label, "tasks_learnt": position, "seeds": point.n, **_interval(name, point)}
        for arm in section.arms
        for position, point in learning_curve(arm).items()
    ]


def replay_records(section: SectionSummary) -> list[Record]:
    return [
        {"strategy": arm.label, "by": by.removeprefix("by_"), "group": name, "share": share}
        for arm in section.arms
        for by in ("by_class", "by_age")
        for name, share in replay_shares(arm, by).items()
    ]


def _comparison(arm: ArmSummary) -> Record:
    comparison = arm.comparison
    difference = comparison.difference if comparison else None
    tested = comparison and difference and difference.n > 1
    return {
        "seeds_needed": comparison.seeds_needed if comparison else None,
        "pairs": difference.n if difference else None,
        "wins": comparison.wins if comparison and difference else None,
        **_interval("difference", difference),
        "covers": ("seeds and items" if difference.items else "seeds") if difference else None,
        "sequential": difference.sequential if difference else None,
        "p": difference.p if difference and tested else None,
        "holm_p": comparison.holm_p if comparison and tested else None,
    }


def _counts(arm: ArmSummary) -> Record:
    return {"finished": len(arm.finished), "diverged": len(arm.diverged), "missing": arm.missing}


def _interval(name: str, value: Estimate | None) -> Record:
    low, high = (value.low, value.high) if value and math.isfinite(value.margin) else (None, None)
    sd = value.sd if value and value.n > 1 else None
    return {name: value.mean if value else None, f"{name}_low": low, f"{name}_high": high, f"{name}_sd": sd}


def _forms(names: Iterable[str]) -> Record:
    """A CSV file has no caption, so a column says which form of forgetting it holds."""
    return {f"{name}_averaged": METRICS[name].averaged for name in names if name in METRICS and METRICS[name].averaged}


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    # The apostrophe stops a spreadsheet from reading a name as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", printable(text).translate(_LATEX))
