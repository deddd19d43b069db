"""The `data` commands."""

from pathlib import Path
from typing import Annotated

import typer

from replaybench.cli.options import Flags, with_flags
from replaybench.cli.terminal import show_table
from replaybench.errors import ReplayBenchError

_SHEET = Path("contact-sheet.png")

app = typer.Typer(help="Look at a data set, or generate one.", rich_markup_mode=None)


@app.command()
@with_flags("root", "image_size", "scenario", "tasks", "samples_per_task", "order", "seed", "set")
def inspect(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A data set's name, or your own folder or file.")],
    flags: Flags,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help=f"Where to draw the samples. Default: {_SHEET}.")
    ] = None,
) -> None:
    """Show how a data set is read and split into tasks.

    For images, it also draws a sheet of samples.
    """
    from replaybench.analysis.text import printable
    from replaybench.data import inspection
    from replaybench.experiments.designer import Designer
    from replaybench.files import write_atomically

    settings = flags.settings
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
        show_table(["Column", "Role"], [list(column) for column in dataset.columns])
    if dataset.kind != "puzzles" and not run.target.is_sequence:
        print()
        header, rows = inspection.target_rows(dataset)
        show_table(header, rows, numeric=range(1, len(header)))
    print(f"\nTasks in the {run.spec.scenario} scenario")
    shown = [0, 1, 2, 3, 4] if dataset.has_classes else [0, 2, 3, 4]
    header = ["Task", "Classes", "Train", "Validation", "Test"]
    rows = [[row[index] for index in shown] for row in [header, *inspection.task_rows(tasks)]]
    show_table(rows[0], rows[1:], numeric=range(1, len(shown)))
    if dataset.kind == "text":
        print()
        group = "Class" if dataset.has_classes else "Task"
        show_table([group, "Each task's first text"], inspection.text_rows(dataset, tasks))
    if drawn:
        write_atomically(sheet or _SHEET, inspection.contact_sheet(dataset, tasks))
        print(f"\nContact sheet: {sheet or _SHEET}")


@app.command()
def generate_raven(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write them in.")],
    per_configuration: Annotated[int, typer.Option(metavar="N", help="Problems for each of the 7 layouts.")] = 1000,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same problems.")] = 0,
) -> None:
    """Write RAVEN-style problems in the published npz layout."""
    from replaybench.raven.data import CONFIGURATIONS, write_raven

    write_raven(folder, per_configuration, seed)
    print(f"Wrote {len(CONFIGURATIONS) * per_configuration:,} problems in {folder}")
