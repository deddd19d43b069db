"""OUT/report.html, and the same tables and figures as files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from replaybench.analysis import caveats, charts, exports, forest, heatmaps, provenance, tables
from replaybench.analysis.drawing import add_footnote, house_style, rendered
from replaybench.analysis.headline import headline
from replaybench.analysis.inferred_plan import plan_of_every_run
from replaybench.analysis.packs import Pack, folder_beside, is_pack, read_pack
from replaybench.analysis.pages import filled_page
from replaybench.analysis.plan import Plan, read_plan
from replaybench.analysis.report_files import data_uri, first_picture, question_of, replace_report
from replaybench.analysis.results import flat_record, read_results, result_files
from replaybench.analysis.summary import NO_GAIN, SectionSummary, summarise_tables
from replaybench.errors import ReplayBenchError

_FIGURES = {
    "differences": forest.differences_figure,
    "matrices": heatmaps.matrices_figure,
    "classes": heatmaps.classes_figure,
    "ages": heatmaps.ages_figure,
}
_CHARTS = {"tradeoff": charts.tradeoff_figure, "stream": charts.stream_figure, "compute": charts.compute_figure}
_TABLES = {
    "results": tables.section_table,
    "metrics": tables.metrics_table,
    "controls": tables.controls_table,
    "tuning": tables.tuning_table,
}
_RECORDS = {"results": exports.arm_records, "controls": exports.control_records, "replay": exports.replay_records}

_Files = dict[str, bytes | str]


def write_report(
    folder: Path,
    every_run: bool = False,
    export: bool = False,
    metric: str | None = None,
    within: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> Path:
    """Report on a folder's or pack's plan, or on all its runs if it has none or `every_run` is set."""
    folder = Path(folder)
    if is_pack(folder):
        pack, folder, damaged = read_pack(folder), folder_beside(folder), 0
    else:
        pack = Pack(_stored_plan(folder, may_be_damaged=every_run), read_results(folder))
        damaged = len({path.stem for path in result_files(folder)} - pack.results.keys())
    results = pack.results
    plan = (None if every_run else pack.plan) or plan_of_every_run(pack.plan, results)
    if not plan.sections:
        raise ReplayBenchError(f"{folder} holds no results; give the folder that was passed as --out")
    plan = plan.judged_on(metric, within).relabelled(labels or {})
    planned = plan.run_ids()
    runs = [run for run_id, run in results.items() if run_id in planned]
    if metric and not any(plan.sections[0].metric in run["metrics"] for run in runs):
        raise ReplayBenchError(f"no run in {folder} has {plan.sections[0].metric}; give --metric to the command itself")

    files: _Files = {"tables/runs.csv": exports.as_csv([flat_record(run) for run in runs])}
    formats, parts, number = ["svg", "pdf"] if export else ["svg"], [], 1
    summaries = summarise_tables(plan, results)
    palette = charts.palette_of([section for sections in summaries for section in sections])
    with house_style():
        for sections in summaries:
            parts.append(_table_content(sections, number, folder, formats, palette, files))
            number += len(sections)
    files["report.html"] = filled_page(
        "report.html",
        plan=plan,
        parts=parts,
        run_count=len(runs),
        readings=provenance.readings(runs),
        kinds={section.measure.kind for section in plan.sections},
        outside=len(results.keys() - planned - plan.trial_ids()),
        damaged=damaged,
        question=question_of(plan),
    )
    replace_report(folder, files)
    return folder / "report.html"


def _stored_plan(folder: Path, may_be_damaged: bool) -> Plan | None:
    try:
        return read_plan(folder)
    except ReplayBenchError:
        if may_be_damaged:
            return None
        raise


def _table_content(
    sections: list[SectionSummary],
    first_number: int,
    folder: Path,
    formats: list[str],
    palette: charts.Palette,
    files: _Files,
) -> dict[str, Any]:
    """What the page shows of a section, or of all those of a sweep. Their exports are added to `files`."""
    basis, cautions = caveats.basis(sections), caveats.cautions(sections)

    def add_table(name: str, shown: tables.TextTable, printed: tables.TextTable) -> None:
        for suffix, written, table in (("md", exports.as_markdown, shown), ("tex", exports.as_latex, printed)):
            note = " ".join([table.note, basis, *cautions]) if name.endswith(("results", "sweep")) else table.note
            files[f"tables/{name}.{suffix}"] = written(replace(table, note=note))

    def add_figure(name: str, figure: Figure | None) -> dict[str, Any] | None:
        if figure is None:
            return None
        if sections[0].on_validation and not name.endswith(("classes", "ages")):
            add_footnote(figure, "Measured on validation data")
        drawn = {kind: rendered(figure, kind, f"figures/{name}") for kind in formats}
        files.update({f"figures/{name}.{kind}": content for kind, content in drawn.items()})
        marks = {artist.get_label() for artist in figure.findobj()}
        return {"uri": data_uri(drawn["svg"], "image/svg+xml"), "marks": marks}

    contents = []
    for number, section in enumerate(sections, start=first_number):
        stem, made = _stem(number, section.title), {name: make(section) for name, make in _TABLES.items()}
        for name, table in made.items():
            if table:
                add_table(f"{stem}-{name}", table, tables.paper_table(section) if name == "results" else table)
        for name, make_records in _RECORDS.items():
            if records := make_records(section):
                files[f"tables/{stem}-{name}.csv"] = exports.as_csv(records)
        figures = {name: add_figure(f"{stem}-{name}", draw(section)) for name, draw in _FIGURES.items()}
        figures |= {name: add_figure(f"{stem}-{name}", draw(section, palette)) for name, draw in _CHARTS.items()}
        contents.append(_section_content(section, folder) | {"tables": made, "figures": figures})
    content = {"sections": contents, "basis": basis, "cautions": cautions}
    if sweep := tables.sweep_table(sections):
        name = f"{_stem(first_number, sweep.title)}-sweep"
        add_table(name, sweep, sweep)
        files[f"tables/{name}.csv"] = exports.as_csv(exports.sweep_records(sections))
        return content | {
            "title": sweep.title,
            "sweep": sweep,
            "figure": add_figure(name, charts.sweep_figure(sections, palette)),
        }
    return content | {"title": sections[0].title, "sweep": None}


def _stem(number: int, title: str) -> str:
    return "-".join([f"{number:02}", *re.findall("[a-z0-9]+", title.lower()[:40])])


def _section_content(summary: SectionSummary, folder: Path) -> dict[str, Any]:
    replayed = [(arm, first_picture(arm, "most-replayed.png", folder)) for arm in summary.arms]
    generative = [
        (arm.label, caption, picture)
        for arm in summary.arms
        for name, caption in [("generated.png", "generated samples"), ("reconstructions.png", "reconstructions")]
        if (picture := first_picture(arm, name, folder))
    ]
    return {
        "summary": summary,
        "headline": headline(summary),
        "telling_controls": tables.controls_table(summary, only=lambda control: control.finding != NO_GAIN),
        "idle_controls": tables.controls_table(summary, only=lambda control: control.finding == NO_GAIN),
        "replayed": [
            (arm, picture)
            for arm, picture in replayed
            if not summary.metric.is_users and (picture or "evenness" in arm.estimates)
        ],
        "generative": generative,
        "settings": provenance.shared_settings(summary),
        "differing_settings": provenance.differing_settings(summary),
        "tasks": provenance.tasks_table(summary),
        "environment": provenance.environment(summary),
    }
