"""Tables as files: Markdown and LaTeX as they are shown, CSV with the unrounded numbers."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from replaybench.analysis.averages import replay_shares
from replaybench.analysis.statistics import Estimate
from replaybench.analysis.summary import ArmSummary, Comparison, SectionSummary
from replaybench.analysis.tables import Table
from replaybench.analysis.text import printable

Record = dict[str, Any]

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    # After a line break, these would be read as its arguments.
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
    }
)


def as_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = line(["---:" if numeric else ":---" for numeric in table.numeric])
    header, *rows = (line([_markdown(cell) for cell in row]) for row in [table.header, *table.rows])
    return "\n".join([f"### {_markdown(table.title)}", "", header, rule, *rows, "", _markdown(table.note), ""])


def as_latex(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = [
            _latex(cell).replace("-", "$-$") if numeric and re.match(r"-\d", cell) else _latex(cell)
            for cell, numeric in zip(cells, table.numeric, strict=True)
        ]
        return " & ".join(escaped) + r" \\"

    return "\n".join(
        [
            rf"% {_latex(table.title)}. {_latex(table.note)} Needs \usepackage{{booktabs}}.",
            rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in table.numeric)}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *map(line, table.rows),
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


def arm_records(section: SectionSummary) -> list[Record]:
    records = []
    for arm in section.arms:
        record = {"strategy": arm.label, **_counts(arm)}
        if section.baseline:
            record |= _comparison(arm.comparison)
        for name, value in arm.estimates.items():
            record |= _interval(name, value)
        records.append(record | {f"paper_{name}": value for name, value in arm.paper.items()})
    return records


def control_records(section: SectionSummary) -> list[Record]:
    return [
        {
            "strategy": control.strategy,
            "control": control.control,
            **_counts(control.arm),
            **_interval("control_accuracy", control.arm.estimates.get("accuracy")),
            **_interval("control_flops", control.arm.estimates.get("flops")),
            "pairs": control.surviving.n if control.surviving else 0,
            **_interval("gain", control.gain),
            **_interval("over_control", control.surviving),
            "survives": control.share,
            "finding": control.finding,
        }
        for control in section.controls
    ]


def replay_records(section: SectionSummary) -> list[Record]:
    return [
        {"strategy": arm.label, "by": by.removeprefix("by_"), "group": name, "share": share}
        for arm in section.arms
        for by in ("by_class", "by_age")
        for name, share in replay_shares(arm, by).items()
    ]


def _comparison(comparison: Comparison | None) -> Record:
    difference = comparison.difference if comparison else None
    tested = comparison and difference and difference.n > 1
    return {
        "verdict": comparison.verdict if comparison else "baseline",
        "seeds_needed": comparison.seeds_needed if comparison else None,
        "pairs": difference.n if difference else None,
        **_interval("difference", difference),
        "p": difference.p if difference and tested else None,
        "holm_p": comparison.holm_p if comparison and tested else None,
    }


def _counts(arm: ArmSummary) -> Record:
    return {"finished": len(arm.finished), "diverged": len(arm.diverged), "missing": arm.missing}


def _interval(name: str, value: Estimate | None) -> Record:
    low, high = (value.low, value.high) if value and math.isfinite(value.margin) else (None, None)
    return {name: value.mean if value else None, f"{name}_low": low, f"{name}_high": high}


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
