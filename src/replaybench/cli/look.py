"""The commands that only show things."""

from pathlib import Path
from typing import Annotated

import typer

from replaybench.cli import options
from replaybench.cli.terminal import show_table


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder, or a pack, DIR.jsonl.xz.")],
    every_run: Annotated[bool, typer.Option("--all", help="Every run there, not only the last command's.")] = False,
    export: Annotated[bool, typer.Option("--export", help="Also write the figures as PDF.")] = False,
    metric: options.Metric = None,
    within: options.Within = None,
    label: options.Label = None,
) -> None:
    """Rebuild DIR/report.html, with its tables and figures."""
    from replaybench.analysis.report import write_report

    print(write_report(folder, every_run, export, metric, within, options.labels(label)))


def list_names(
    settings: Annotated[bool, typer.Option("--settings", help="List the settings that --set takes instead.")] = False,
) -> None:
    """List the strategies, methods, models, data sets, presets and studies."""
    from replaybench.data.sources import DATA_SETS
    from replaybench.experiments.study_file import named_studies, read_study
    from replaybench.families import MODELS
    from replaybench.memory.policies import POLICIES
    from replaybench.methods.table import LOSSES, METHODS
    from replaybench.selection.strategies import RECIPES
    from replaybench.settings.presets import PRESETS
    from replaybench.spec import Spec
    from replaybench.targets import TARGETS

    if settings:
        rows = [[name, str(field.default), field.description or ""] for name, field in Spec.model_fields.items()]
        show_table(["Setting", "Default", "Meaning"], rows)
        print("\nData sets, methods and presets change some defaults. A result's spec holds the values that it used.")
        return
    groups = {
        "Strategies (--select)": {name: recipe.summary for name, recipe in RECIPES.items()},
        "Suffixes of a strategy": {
            ":hard :easy": "which end of a score is replayed",
            ":live :cached": "score at each draw, or keep the score from an item's last use",
            ":top :proportional": "take the best, or sample in proportion",
            ":balanced": "an equal share from each task",
        },
        "Methods (--method)": {name: method.summary for name, method in METHODS.items()},
        "Losses (--set loss=)": {name: loss.summary for name, loss in LOSSES.items()},
        "Storage policies (--set keep=)": {name: policy.summary for name, policy in POLICIES.items()},
        "Models (--model)": {name: family.summary for name, family in MODELS.items()},
        "Targets (--set target=)": {name: target.summary for name, target in TARGETS.items()},
        "Data sets (--data), or a path to your own": DATA_SETS,
        "Presets (--preset)": {name: preset.summary for name, preset in PRESETS.items()},
        "Studies (replaybench study NAME)": {name: read_study(path).title for name, path in named_studies().items()},
    }
    for title, entries in groups.items():
        print(title)
        show_table([], [[f"  {name:20}", summary] for name, summary in entries.items()])
        print()
