"""The `replaybench` command. Each subcommand imports its work when it runs, so that --help is quick."""

import io
import sys

import typer

from replaybench.allocator import keep_freed_memory
from replaybench.cli import data, experiments, forgetting, look
from replaybench.cli.options import warn_of_repeats
from replaybench.cli.terminal import complain, log_shown
from replaybench.errors import ReplayBenchError, one_line

app = typer.Typer(
    help="Find out what a continually learning network should replay. To start, run: replaybench compare",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (experiments.compare, experiments.run, experiments.study, experiments.recommend, look.report):
    app.command()(command)
app.command()(forgetting.self_replay)
app.command()(forgetting.drift)
app.command("list")(look.list_names)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        import replaybench

        print(replaybench.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    keep_freed_memory()


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # A character that the locale lacks must not stop a table printing.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_shown():
            warn_of_repeats(arguments)
            sys.exit(app(arguments or ["--help"], prog_name="replaybench", standalone_mode=False, obj=arguments))
    except ReplayBenchError as error:
        complain(one_line(error))
        sys.exit(1)
    except Exception as error:
        # Typer's usage errors are known by this method, since their class moves from one release to the next.
        if not hasattr(error, "format_message"):
            raise
        complain(" ".join(error.format_message().split()))
        sys.exit(2)
