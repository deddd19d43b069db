"""The commands that only show things."""

from pathlib import Path
from typing import Annotated

import typer

from replaybench.cli.options import Flags, with_flags
from replaybench.cli.terminal import show_table


@with_flags("metric", "within", "label")
def report(
    flags: Flags,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="An --out folder, or a pack named DIR.jsonl.xz.")],
    baseline: Annotated[str | None, typer.Option(metavar="ARM", help="Compare every other arm with this one.")] = None,
    every_run: Annotated[bool, typer.Option("--all", help="Cover every run, not only the last command's.")] = False,
    export: Annotated[bool, typer.Option("--export", help="Also write the figures as PDF.")] = False,
    sd: Annotated[bool, typer.Option("--sd", help="In LaTeX tables, give standard deviations, not intervals.")] = False,
) -> None:
    """Print a folder's verdicts and rebuild its report, without training.

    It writes DIR/report.html, with its tables in DIR/tables and its figures in DIR/figures.
    """
    from replaybench.analysis.report import judged_runs, write_files
    from replaybench.cli.findings import show_sections

    judged = judged_runs(folder, baseline, flags.metric, flags.within, flags.labels() or {}, every_run)
    page = write_files(judged, export, sd)
    show_sections(judged.plan, judged.results)
    print(f"\nReport: {page}")


def list_names(
    settings: Annotated[bool, typer.Option("--settings", help="List the settings that --set takes.")] = False,
) -> None:
    """List the strategies, methods, data sets and other names."""
    from replaybench.analysis.measures import METRICS
    from replaybench.data.sources import DATA_SETS
    from replaybench.experiments.study_file import named_studies, read_study
    from replaybench.families import MODELS
    from replaybench.memory.policies import POLICIES
    from replaybench.methods.table import LOSSES, METHODS
    from replaybench.selection.strategies import RECIPES
    from replaybench.settings.presets import PRESETS
    from replaybench.settings.protocols import PROTOCOLS
    from replaybench.spec import Spec
    from replaybench.targets import TARGETS

    if settings:
        rows = [[name, str(field.default), field.description or ""] for name, field in Spec.model_fields.items()]
        show_table(["Setting", "Default", "Meaning"], rows, wrap_at=64)
        print("\nData sets, methods, protocols and presets change some defaults. A result lists the values it used.")
        return
    groups = {
        "Strategies (--select)": {name: recipe.summary for name, recipe in RECIPES.items()},
        "Suffixes of a strategy, as in entropy:easy": {
            ":hard :easy": "replay the items that the score finds hardest, or easiest",
            ":live :cached": "score at each draw, or keep the score from an item's last use",
            ":top :proportional": "take the top scores, or draw with chances that follow the scores",
            ":balanced": "replay an equal share from each task",
        },
        "Methods (--method)": {name: method.summary for name, method in METHODS.items()},
        "Losses (--set loss=)": {name: loss.summary for name, loss in LOSSES.items()},
        "Storage policies (--set keep=)": {name: policy.summary for name, policy in POLICIES.items()},
        "Models (--model)": {name: family.summary for name, family in MODELS.items()},
        "Targets (--set target=)": {name: target.summary for name, target in TARGETS.items()},
        "Metrics (--metric)": {name: metric.meaning for name, metric in METRICS.items() if not metric.is_retired},
        "Data sets (--data), or a path to your own": DATA_SETS,
        "Protocols (--protocol)": {name: protocol.summary for name, protocol in PROTOCOLS.items()},
        "Presets (--preset)": {name: preset.summary for name, preset in PRESETS.items()},
        "Studies (replaybench study NAME)": {name: read_study(path).title for name, path in named_studies().items()},
    }
    for title, entries in groups.items():
        print(title)
        show_table(["", ""], [[f"  {name:20}", summary] for name, summary in entries.items()], wrap_at=76)
        print()
