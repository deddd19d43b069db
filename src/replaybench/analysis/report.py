"""OUT/report.html, and the same tables and figures as files."""

import re
from pathlib import Path
from typing import Any

import jinja2

from replaybench.analysis import charts, exports, forest, heatmaps, provenance, tables
from replaybench.analysis.drawing import add_footnote, house_style, rendered
from replaybench.analysis.headline import headline
from replaybench.analysis.inferred_plan import plan_from_results
from replaybench.analysis.pictures import data_uri, first_picture
from replaybench.analysis.plan import read_plan
from replaybench.analysis.results import flat_record, read_results, result_files
from replaybench.analysis.summary import SectionSummary, summarise
from replaybench.analysis.text import counted, percent
from replaybench.errors import ReplayBenchError
from replaybench.files import write_atomically

_FIGURES = {
    "differences": forest.differences_figure,
    "stream": charts.stream_figure,
    "matrices": heatmaps.matrices_figure,
    "compute": charts.compute_figure,
    "classes": heatmaps.classes_figure,
    "ages": heatmaps.ages_figure,
}
_TABLES = {"results": tables.section_table, "metrics": tables.metrics_table, "controls": tables.controls_table}
_RECORDS = {"results": exports.arm_records, "controls": exports.control_records, "replay": exports.replay_records}

# Only files named like exports are cleared away, so that the user's own files in these folders are safe.
_EXPORT_NAME = re.compile(rf"\d\d+-([a-z0-9-]+-)?({'|'.join(_FIGURES | _TABLES | _RECORDS)})\.(csv|md|tex|svg|pdf)")

_Files = dict[str, bytes | str]


def write_report(folder: Path, every_run: bool = False, export: bool = False) -> Path:
    """Report on the folder's plan, or on all its runs if it has none or `every_run` is set. `export` adds PDFs."""
    folder = Path(folder)
    stored_ids = {path.stem for path in result_files(folder)}
    results = read_results(folder)
    plan = None if every_run else read_plan(folder)
    if plan is None and not results:
        raise ReplayBenchError(f"{folder} holds no results; give the folder that was passed as --out")
    plan = plan or plan_from_results(results)
    planned = plan.run_ids()
    runs = [run for run_id, run in results.items() if run_id in planned]

    files: _Files = {"tables/runs.csv": exports.as_csv([flat_record(run) for run in runs])}
    sections = []
    for number, summary in enumerate(summarise(plan, results), start=1):
        stem = "-".join([f"{number:02}", *re.findall("[a-z0-9]+", summary.title.lower()[:40])])
        figures = _figure_files(summary, stem, ["svg", "pdf"] if export else ["svg"])
        files |= _table_files(summary, stem) | figures
        drawn = {name: figures.get(f"figures/{stem}-{name}.svg") for name in _FIGURES}
        uris = {name: data_uri(svg, "image/svg+xml") for name, svg in drawn.items() if svg}
        sections.append(_section_content(summary, folder) | {"figures": uris})

    files["report.html"] = _page(
        plan=plan,
        sections=sections,
        run_count=len(runs),
        outside=len(results) - len(runs),
        damaged=len(stored_ids - results.keys()),
    )
    for name, content in files.items():
        write_atomically(folder / name, content.encode(errors="replace") if isinstance(content, str) else content)
    _remove_stale_exports(folder, files)
    return folder / "report.html"


def _table_files(summary: SectionSummary, stem: str) -> _Files:
    files: _Files = {}
    for name, make_table in _TABLES.items():
        if table := make_table(summary):
            files[f"tables/{stem}-{name}.md"] = exports.as_markdown(table)
            files[f"tables/{stem}-{name}.tex"] = exports.as_latex(table)
    for name, make_records in _RECORDS.items():
        if records := make_records(summary):
            files[f"tables/{stem}-{name}.csv"] = exports.as_csv(records)
    return files


def _figure_files(summary: SectionSummary, stem: str, formats: list[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    with house_style():
        for name, draw in _FIGURES.items():
            if figure := draw(summary):
                if summary.on_validation and name not in ("classes", "ages"):
                    add_footnote(figure, "Measured on validation data")
                path = f"figures/{stem}-{name}"
                files |= {f"{path}.{kind}": rendered(figure, kind, path) for kind in formats}
    return files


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
        "tables": {name: make_table(summary) for name, make_table in _TABLES.items()},
        "replayed": [(arm, picture) for arm, picture in replayed if picture or "evenness" in arm.estimates],
        "generative": generative,
        "settings": provenance.shared_settings(summary),
        "own_settings": provenance.own_settings(summary),
        "tasks": provenance.tasks_table(summary),
        "environment": provenance.environment(summary),
    }


def _page(**content: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("replaybench.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": percent, "counted": counted}
    return templates.get_template("report.html").render(content)


def _remove_stale_exports(folder: Path, current: _Files) -> None:
    for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
        if _EXPORT_NAME.fullmatch(path.name) and path.relative_to(folder).as_posix() not in current:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise ReplayBenchError(f"cannot remove the outdated {path}: {error.strerror}") from error
