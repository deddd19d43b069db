"""The commands that train."""

import logging
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from replaybench.cli.options import SETTINGS, SHARED, Flags, with_flags
from replaybench.cli.terminal import complain, progress
from replaybench.errors import ReplayBenchError

if TYPE_CHECKING:
    from replaybench.experiments.findings import Findings
    from replaybench.experiments.study import Study
    from replaybench.running.execution import Execution

log = logging.getLogger("replaybench")

Quick = Annotated[bool, typer.Option("--quick", help="Run the protocol's small form, to try it out on a CPU.")]


@with_flags(*SETTINGS, "out", "save_model", "tensorboard", "checkpoint_every")
def run(
    flags: Flags,
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON, in place of the tables.")] = False,
    quick: Quick = False,
) -> None:
    """Train and test one learner with one seed."""
    with _resumable():
        from replaybench.cli.findings import show_run
        from replaybench.experiments.findings import train_one
        from replaybench.running.folder import Folder, as_json

        if any("," in flags.settings.get(name, "") for name in ("select", "method")):
            raise ReplayBenchError("run takes one strategy and one method; compare takes several")
        # Anything that the user's code prints goes to stderr, so that it cannot spoil the JSON.
        with progress("tasks") as advance, redirect_stdout(sys.stderr):
            execution = replace(flags.execution(), jobs=1, on_step=advance)
            result = train_one(_settings(flags, quick), execution, raises=False)
    if json:
        print(as_json(result), end="")
    else:
        show_run(result)
    sys.stdout.flush()
    log.info("Result: %s", Folder(execution.out).result_path(result["id"]))
    for name, path in result["files"].items():
        if name == "model.json":
            log.info("Model: replaybench.load_model(%r)", str((execution.out / path).parent))
        elif name.endswith(".png") and name != "most-replayed.png":
            log.info("%s: %s", name.partition(".")[0].capitalize(), execution.out / path)


@with_flags(*SETTINGS, *SHARED)
def compare(
    context: typer.Context,
    flags: Flags,
    controls: Annotated[
        bool, typer.Option("--controls", help="Add runs that show whether a gain is only a side effect of a strategy.")
    ] = False,
    omega: Annotated[
        bool | None, typer.Option(help="Also train the offline model that omega needs. Default: on RAVEN only.")
    ] = None,
    quick: Quick = False,
) -> None:
    """Compare strategies with random replay, seed by seed.

    --select and --method take lists, such as random,entropy:hard,mir, and --select all takes every strategy. Each entry
    is one arm of the comparison. By default, Yang et al.'s strategies are run with 20 seeds or, on RAVEN, Hayes and
    Kanan's with 3.
    """
    with _resumable():
        from replaybench.experiments.comparison import comparison_study

        execution, seeds = flags.execution(), flags.seed_count()
        settings = _settings(flags, quick)
        built = comparison_study(settings, flags.procedure(), seeds=seeds, controls=controls, omega=omega)
        _run_study(context, built, execution, flags.dry_run)


@with_flags(*(name for name in SETTINGS if name != "seed"), *SHARED)
def study(
    context: typer.Context,
    flags: Flags,
    name: Annotated[str, typer.Argument(metavar="FILE.toml|NAME", help="A file, or a name from replaybench list.")],
    quick: Annotated[bool, typer.Option("--quick", help="Run the study's small form, which suits 2 cores.")] = False,
    only: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Run only the sections that have this in their title.")
    ] = None,
) -> None:
    """Run the comparisons that a study file describes.

    Settings that you give here replace those in the file.
    """
    with _resumable():
        from replaybench.experiments.study import open_study

        execution, seeds = flags.execution(), flags.seed_count()
        opened = open_study(name, flags.settings, seeds=seeds, quick=quick, only=only, procedure=flags.procedure())
        _run_study(context, opened, execution, flags.dry_run)


@with_flags(
    *["data", "root", "image_size", "scenario", "tasks", "samples_per_task", "order", "model", "encoder"],
    *["memory", "candidates", "replay_batch", "batch", "lr", "device", "threads", "select", "set"],
    *["metric", "within", "out", "jobs", "dask"],
)
def recommend(
    context: typer.Context,
    flags: Flags,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="How long to spend, such as 90s or 2h. With 0, nothing is trained.")
    ] = "10m",
) -> None:
    """Find out what to replay on your data.

    It tries several recipes on validation data, and judges them by steady accuracy or loss unless --metric names
    another. --select takes a list of strategies to try in place of the usual ones. Given chats, or text with
    --set target=next-token, it finds how much a language model should replay. It prints Python that saves the model.
    """
    with _resumable():
        from replaybench.cli.advice import show_advice
        from replaybench.cli.findings import show_sections, watched
        from replaybench.experiments.recommendation import recommend

        execution, procedure = flags.execution(), replace(flags, budget=budget).procedure()
        with watched() as watch:
            advice = recommend(flags.settings, procedure, execution, _command(context), watch=watch)
        if advice.findings and advice.findings.results:
            show_sections(advice.findings.plan, advice.findings.results)
            _report(advice.findings, execution)
        show_advice(advice)


def _settings(flags: Flags, quick: bool) -> dict[str, str]:
    from replaybench.settings.protocols import QUICK

    if not quick:
        return flags.settings
    if "protocol" not in flags.settings:
        raise ReplayBenchError("--quick is the small form of a --protocol; --samples-per-task shortens any stream")
    return flags.settings | {"protocol": flags.settings["protocol"].removesuffix(QUICK) + QUICK}


def _run_study(context: typer.Context, study: "Study", execution: "Execution", dry_run: bool) -> None:
    from replaybench.cli.dry_run import show_study
    from replaybench.cli.findings import show_sections, watched
    from replaybench.experiments.findings import train_design

    if dry_run:
        show_study(study, execution)
        return
    design = study.checked_design(execution)
    with watched() as watch:
        findings = train_design(design, execution, _command(context), watch=watch)
    if findings.results:
        show_sections(findings.plan, findings.results)
    if findings.out_of_time:
        print("The time budget ran out. Repeat the command to carry on.")
    try:
        if findings.results:
            _report(findings, execution)
    finally:  # Failures come last, even if the report cannot be written.
        for line in findings.failure_lines():
            complain(line)
    if findings.failures:
        raise typer.Exit(1)


def _command(context: typer.Context) -> str:
    return shlex.join(["replaybench", *context.obj])


def _report(findings: "Findings", execution: "Execution") -> None:
    from replaybench.experiments.findings import report_on

    sys.stdout.flush()
    print(f"\nReport: {report_on(findings.plan, execution.out)}", flush=True)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        complain("interrupted; repeat the command to carry on from what was saved")
        raise typer.Exit(128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)) from None
