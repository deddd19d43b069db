"""The `data` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from replaybench.cli.options import with_settings
from replaybench.cli.terminal import show_table
from replaybench.errors import ReplayBenchError

_SHEET = Path("contact-sheet.png")

app = typer.Typer(help="Look at a data set, or generate one.", rich_markup_mode=None)


@app.command()
@with_settings("root", "image_size", "scenario", "tasks", "samples_per_task", "order", "seed")
def inspect(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A data set's name, or your own folder or file.")],
    *,
    settings: dict[str, Any],
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help=f"Where to draw the samples. Default: {_SHEET}.")
    ] = None,
) -> None:
    """Show what was understood: shape, columns, classes, tasks and a contact sheet."""
    from replaybench.analysis.text import printable
    from replaybench.data import inspection
    from replaybench.experiments.designer import Designer
    from replaybench.files import write_atomically

    if "data" in settings:
        raise ReplayBenchError(f"data is given twice, as {source} and as {settings['data']}")
    if sheet and sheet.suffix.lower() != ".png":
        raise ReplayBenchError(f"--sheet should end in .png, not {sheet.name!r}")
    run = Designer().run_for({}, settings | {"data": source})
    dataset, tasks = run.dataset, run.tasks
    drawn = dataset.kind in ("images", "puzzles")
    if sheet and not drawn:
        raise ReplayBenchError(f"--sheet has no effect on {dataset.kind}, which cannot be drawn")
    print(printable(inspection.overview(dataset)))
    if dataset.columns:
        print()
        show_table(["Column", "Role"], [list(column) for column in dataset.columns], [False, False])
    if dataset.kind != "puzzles" and dataset.target != "next-token":
        print()
        header, rows = inspection.target_rows(dataset)
        show_table(header, rows, [False] + [True] * (len(header) - 1))
    print(f"\n{run.spec.scenario} scenario")
    shown = [0, 1, 2, 3, 4] if dataset.target == "class" else [0, 2, 3, 4]
    header = ["Task", "Classes", "Train", "Validation", "Test"]
    rows = [[row[index] for index in shown] for row in [header, *inspection.task_rows(tasks)]]
    show_table(rows[0], rows[1:], [index > 0 for index in shown])
    if dataset.kind == "text":
        print()
        group = "Class" if dataset.target == "class" else "Task"
        show_table([group, "Each task's first text"], inspection.text_rows(dataset, tasks), [False, False])
    if drawn:
        write_atomically(sheet or _SHEET, inspection.contact_sheet(dataset, tasks))
        print(f"\nContact sheet: {sheet or _SHEET}")


@app.command()
def generate_raven(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    per_configuration: Annotated[int, typer.Option(metavar="N", help="Problems in each of the seven.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
) -> None:
    """Write RAVEN-style problems in the published npz layout."""
    from replaybench.raven.data import CONFIGURATIONS, write_raven

    write_raven(folder, per_configuration, seed)
    print(f"{len(CONFIGURATIONS) * per_configuration:,} problems in {folder}")
