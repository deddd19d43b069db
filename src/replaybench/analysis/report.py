"""OUT/report.html, and the same tables and figures as files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from replaybench.analysis import caveats, charts, exports, forest, heatmaps, provenance, tables
from replaybench.analysis.drawing import add_footnote, house_style, rendered
from replaybench.analysis.headline import headline
from replaybench.analysis.inferred_plan import plan_of_every_run
from replaybench.analysis.packs import Pack, folder_beside, is_pack, read_pack
from replaybench.analysis.pages import data_uri, filled_page, first_picture
from replaybench.analysis.plan import Plan, read_plan
from replaybench.analysis.report_files import PAGE, RUNS, question_of, replace_report
from replaybench.analysis.results import AnyPath, Result, read_results, result_files
from replaybench.analysis.summary import NO_GAIN, SectionSummary, summarise_tables
from replaybench.analysis.tables import TextTable
from replaybench.errors import ReplayBenchError, check_type


def write_report(
    folder: AnyPath,
    *,
    baseline: str | None = None,
    metric: str | None = None,
    within: float | None = None,
    labels: Mapping[str, str] | None = None,
    every_run: bool = False,
    export: bool = False,
    sd: bool = False,
) -> Path:
    """Writes the report, tables and figures of finished runs, without training.

    Args:
        folder: An output folder, or a pack of results.
        baseline: The arm that every other arm is compared with, in place of the original baseline.
        metric: What the arms are judged by, in place of the original metric.
        within: A smaller difference counts as equal.
        labels: The names under which arms are shown, as in `{"entropy:hard": "Entropy"}`.
        every_run: Cover every run in the folder, and not only the last command's.
        export: Also write the figures as PDF.
        sd: In the LaTeX tables, give standard deviations in place of intervals.

    Returns:
        The path of the report's page.
    """
    check_type("folder", folder, str | os.PathLike, "a folder's path")
    check_type("baseline", baseline, str | None, "a name")
    check_type("metric", metric, str | None, "a name")
    check_type("labels", labels, Mapping | None, "a dict of new labels by arm")
    for name, flag in {"every_run": every_run, "export": export, "sd": sd}.items():
        check_type(name, flag, bool, "True or False")
    return write_files(judged_runs(Path(folder), baseline, metric, within, labels or {}, every_run), export, sd)


@dataclass(frozen=True)
class JudgedRuns:
    folder: Path  # Where their report goes.
    plan: Plan
    results: Mapping[str, Result]
    damaged: int  # How many results could not be read.

    @property
    def planned(self) -> list[Result]:
        ids = self.plan.run_ids()
        return [run for run_id, run in self.results.items() if run_id in ids]


def judged_runs(
    folder: Path,
    baseline: str | None,
    metric: str | None,
    within: float | None,
    labels: Mapping[str, str],
    every_run: bool,
) -> JudgedRuns:
    """The runs of a folder or a pack, with their plan changed as `write_report` describes."""
    if is_pack(folder):
        pack, folder, damaged = read_pack(folder), folder_beside(folder), 0
    else:
        pack = Pack(_stored_plan(folder, may_be_damaged=every_run), read_results(folder))
        damaged = len({path.stem for path in result_files(folder)} - pack.results.keys())
    results = pack.results
    plan = (None if every_run else pack.plan) or plan_of_every_run(pack.plan, results)
    if not plan.sections:
        raise ReplayBenchError(f"{folder} holds no results; give the folder that was passed as --out")
    plan = (plan if baseline is None else plan.against(baseline)).judged_on(metric, within).relabelled(labels)
    judged = JudgedRuns(folder, plan, results, damaged)
    if metric and not any(plan.sections[0].metric in run["metrics"] for run in judged.planned):
        raise ReplayBenchError(
            f"no run in {folder} has {plan.sections[0].metric}; repeat the command that trained them with that --metric"
        )
    return judged


def write_files(judged: JudgedRuns, export: bool, sd: bool) -> Path:
    folder, plan, results, runs = judged.folder, judged.plan, judged.results, judged.planned
    summaries = summarise_tables(plan, results)
    palette = charts.palette_of([section for sections in summaries for section in sections])
    report = _Report(folder, palette, formats=["svg", "pdf"] if export else ["svg"], with_sd=sd)
    with house_style():
        parts = [report.add_part(sections) for sections in summaries]
    page = filled_page(
        PAGE,
        plan=plan,
        parts=parts,
        run_count=len(runs),
        readings=provenance.readings(runs),
        outside=len(results.keys() - plan.run_ids() - plan.trial_ids()),
        damaged=judged.damaged,
        question=question_of(plan),
    )
    replace_report(folder, {RUNS: exports.as_csv(exports.run_records(runs)), **report.files, PAGE: page})
    return folder / PAGE


@dataclass
class _Report:
    """Gathers a report's files. Each `add_` method adds some, and returns what the page shows of them."""

    folder: Path
    palette: charts.Palette
    formats: list[str]
    with_sd: bool
    files: dict[str, bytes | str] = field(default_factory=dict)
    sections_added: int = 0

    def add_part(self, sections: list[SectionSummary]) -> dict[str, Any]:
        """A part is one section, or all the sections of a sweep."""
        basis, cautions = caveats.basis(sections), caveats.cautions(sections)
        first_number, footnotes = self.sections_added + 1, [basis, *cautions]
        contents = [self.add_section(section, footnotes) for section in sections]
        part = {"sections": contents, "basis": basis, "cautions": cautions}
        sweep = tables.sweep_table(sections)
        if sweep is None:
            return {**part, "title": sections[0].title, "sweep": None}
        name = f"{_stem(first_number, sweep.title)}-sweep"
        self.add_table(name, sweep, tables.sweep_table(sections, for_paper=True, with_sd=self.with_sd), footnotes)
        self.files[f"tables/{name}.csv"] = exports.as_csv(exports.sweep_records(sections))
        figure = self.add_figure(name, charts.sweep_figure(sections, self.palette), sections[0].on_validation)
        return {**part, "title": sweep.title, "sweep": sweep, "figure": figure}

    def add_section(self, section: SectionSummary, footnotes: list[str]) -> dict[str, Any]:
        self.sections_added += 1
        stem, with_sd = _stem(self.sections_added, section.title), self.with_sd
        results, metrics = tables.section_table(section), tables.metrics_table(section)
        self.add_table(f"{stem}-controls", tables.controls_table(section))
        shown = {
            "results": self.add_table(f"{stem}-results", results, tables.paper_table(section, with_sd), footnotes),
            "metrics": self.add_table(f"{stem}-metrics", metrics, tables.metrics_table(section, with_sd)),
            "tuning": self.add_table(f"{stem}-tuning", tables.tuning_table(section)),
        }
        for name, records in [
            ("results", exports.arm_records(section)),
            ("controls", exports.control_records(section)),
            ("stream", exports.curve_records(section)),
            ("replay", exports.replay_records(section)),
        ]:
            if records:
                self.files[f"tables/{stem}-{name}.csv"] = exports.as_csv(records)
        on_validation = section.on_validation
        figures = {
            name: self.add_figure(f"{stem}-{name}", figure, on_validation and name not in ("classes", "ages"))
            for name, figure in [
                ("differences", forest.differences_figure(section)),
                ("tradeoff", charts.tradeoff_figure(section, self.palette)),
                ("stream", charts.stream_figure(section, self.palette)),
                ("compute", charts.compute_figure(section, self.palette)),
                ("matrices", heatmaps.matrices_figure(section)),
                ("classes", heatmaps.shares_figure(section, "by_class")),
                ("ages", heatmaps.shares_figure(section, "by_age")),
            ]
        }
        return _section_content(section, self.folder) | {"tables": shown, "figures": figures}

    def add_table(
        self, name: str, shown: TextTable | None, printed: TextTable | None = None, footnotes: Sequence[str] = ()
    ) -> TextTable | None:
        """Markdown gets the table as the page shows it. LaTeX gets its `printed` form, if it has one."""
        for suffix, written, table in (("md", exports.as_markdown, shown), ("tex", exports.as_latex, printed or shown)):
            if table:
                notes = [*table.notes, *filter(None, footnotes)]
                self.files[f"tables/{name}.{suffix}"] = written(replace(table, notes=notes))
        return shown

    def add_figure(self, name: str, figure: Figure | None, on_validation: bool) -> dict[str, Any] | None:
        if figure is None:
            return None
        if on_validation:
            add_footnote(figure, "Measured on validation data")
        drawn = {kind: rendered(figure, kind, f"figures/{name}") for kind in self.formats}
        self.files |= {f"figures/{name}.{kind}": content for kind, content in drawn.items()}
        marks = {artist.get_label() for artist in figure.findobj()}
        return {"uri": data_uri(drawn["svg"], "image/svg+xml"), "marks": marks}


def _stored_plan(folder: Path, may_be_damaged: bool) -> Plan | None:
    try:
        return read_plan(folder)
    except ReplayBenchError:
        if may_be_damaged:
            return None
        raise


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
    telling = [control for control in summary.controls if control.finding != NO_GAIN]
    idle = [control for control in summary.controls if control.finding == NO_GAIN]
    return {
        "summary": summary,
        "headline": headline(summary),
        "telling_controls": tables.controls_table(replace(summary, controls=telling)),
        "idle_controls": tables.controls_table(replace(summary, controls=idle)),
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
