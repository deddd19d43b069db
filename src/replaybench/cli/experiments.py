"""The commands that train. Flags that several of them share are read by `_execution` and `_procedure`."""

import logging
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replaybench.cli import options
from replaybench.cli.options import DEFAULT_OUT, with_settings
from replaybench.cli.terminal import complain, progress
from replaybench.errors import ReplayBenchError

if TYPE_CHECKING:
    from replaybench.experiments.findings import Findings
    from replaybench.experiments.procedure import Procedure
    from replaybench.experiments.study import Study
    from replaybench.running.execution import Execution

log = logging.getLogger("replaybench")


@with_settings()
def run(
    context: typer.Context,
    *,
    settings: dict[str, Any],
    out: options.Out = DEFAULT_OUT,
    json: Annotated[bool, typer.Option("--json", help="Print the result file, and nothing else, on stdout.")] = False,
    save_model: options.SaveModel = False,
    tensorboard: options.TensorBoard = False,
    checkpoint_every: options.CheckpointEvery = 120,
) -> None:
    """Train and test one learner with one seed."""
    with _resumable():
        from replaybench.cli.findings import show_run
        from replaybench.experiments.findings import train_one
        from replaybench.running.folder import Folder, as_json

        if any("," in settings.get(name, "") for name in ("select", "method")):
            raise ReplayBenchError("run takes one strategy and one method; compare takes several")
        # A user's own code may print.
        with progress("tasks") as advance, redirect_stdout(sys.stderr):
            execution = _execution(context, jobs=1, on_step=advance)
            result = train_one(settings, execution, raises=False)
    if json:
        print(as_json(result), end="")
    else:
        show_run(result)
    log.info("result: %s", Folder(execution.out).result_path(result["id"]))
    for name, path in result["files"].items():
        if name != "most-replayed.png":
            log.info("%s: %s", name.partition(".")[0], execution.out / path)


@with_settings()
def compare(
    context: typer.Context,
    *,
    settings: dict[str, Any],
    seeds: options.Seeds = None,
    budget: options.Budget = None,
    metric: options.Metric = None,
    within: options.Within = None,
    tune: options.Tune = None,
    sweep: options.Sweep = None,
    bounds: options.Bounds = None,
    label: options.Label = None,
    controls: Annotated[bool, typer.Option("--controls", help="Add the runs that explain each gain.")] = False,
    omega: Annotated[bool | None, typer.Option(help="Run the offline reference. Default: on RAVEN only.")] = None,
    out: options.Out = DEFAULT_OUT,
    dry_run: options.DryRun = False,
    jobs: options.Jobs = None,
    dask: options.Dask = None,
    shard: options.Shard = None,
    save_model: options.SaveModel = False,
    tensorboard: options.TensorBoard = False,
    checkpoint_every: options.CheckpointEvery = 120,
) -> None:
    """Compare strategies with random replay, seed by seed.

    --select and --method take lists, such as random,entropy:hard,mir. The default is 20 seeds of Yang et al.'s
    strategies, or on RAVEN 3 seeds of Hayes and Kanan's. --select all takes every strategy.
    """
    with _resumable():
        from replaybench.experiments.comparison import comparison_study

        execution, procedure = _execution(context), _procedure(context)
        built = comparison_study(settings, procedure, seeds=options.seed_count(seeds), controls=controls, omega=omega)
        _run_study(context, built, execution)


@with_settings(without="seed")
def study(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="FILE.toml|NAME", help="A study file, or a name from the list.")],
    *,
    settings: dict[str, Any],
    quick: Annotated[bool, typer.Option("--quick", help="The study's small scale, which suits 2 cores.")] = False,
    only: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only the sections with this in their title.")
    ] = None,
    seeds: options.Seeds = None,
    budget: options.Budget = None,
    metric: options.Metric = None,
    within: options.Within = None,
    tune: options.Tune = None,
    sweep: options.Sweep = None,
    bounds: options.Bounds = None,
    label: options.Label = None,
    out: options.Out = DEFAULT_OUT,
    dry_run: options.DryRun = False,
    jobs: options.Jobs = None,
    dask: options.Dask = None,
    shard: options.Shard = None,
    save_model: options.SaveModel = False,
    tensorboard: options.TensorBoard = False,
    checkpoint_every: options.CheckpointEvery = 120,
) -> None:
    """Run a grid of settings and seeds. Settings given here win over the study's."""
    with _resumable():
        from replaybench.experiments.study import open_study

        execution, procedure = _execution(context), _procedure(context)
        opened = open_study(
            name, settings, seeds=options.seed_count(seeds), quick=quick, only=only, procedure=procedure
        )
        _run_study(context, opened, execution)


@with_settings(
    *["data", "root", "image_size", "scenario", "tasks", "samples_per_task", "order", "model", "encoder"],
    *["memory", "candidates", "replay_batch", "batch", "lr", "device", "threads", "select"],
)
def recommend(
    context: typer.Context,
    *,
    settings: dict[str, Any],
    budget: Annotated[str, typer.Option(metavar="TIME", help="Such as 90s, 10m or 2h; 0 measures nothing.")] = "10m",
    metric: options.Metric = None,
    within: options.Within = None,
    out: options.Out = DEFAULT_OUT,
    jobs: options.Jobs = None,
    dask: options.Dask = None,
) -> None:
    """Find what to replay on your data, by a race on validation data.

    --select takes a list of strategies to race, in place of the usual contenders. The verdict is on steady accuracy or
    loss, unless --metric names another. With --set target=next-token, it finds how much a language model should replay.
    """
    with _resumable():
        from replaybench.cli.advice import show_advice
        from replaybench.cli.findings import show_sections, watched
        from replaybench.experiments.recommendation import recommend

        execution = _execution(context)
        with watched() as watch:
            advice = recommend(settings, _procedure(context), execution, _command(context), watch=watch)
        if advice.findings and advice.findings.results:
            show_sections(advice.findings.plan, advice.findings.results)
            _report(advice.findings, execution)
        show_advice(advice)


def _execution(context: typer.Context, **fixed: Any) -> "Execution":
    """From those of the command's flags that say where and how runs are carried out."""
    from replaybench.running.execution import Execution

    names = ("jobs", "dask", "shard", "save_model", "tensorboard", "checkpoint_every")
    flags = {name: value for name, value in context.params.items() if name in names}
    return Execution(Path(context.params["out"]), **flags, **fixed)


def _procedure(context: typer.Context) -> "Procedure":
    """From those of the command's flags that say how arms are judged."""
    from replaybench.experiments.procedure import procedure_from

    flags = {name: context.params.get(name) for name in ("metric", "within", "budget", "bounds")}
    grids: dict[str, Any] = {name: options.grid(name, context.params.get(name)) for name in ("tune", "sweep")}
    return procedure_from(**flags, **grids, labels=options.labels(context.params.get("label")))


def _run_study(context: typer.Context, study: "Study", execution: "Execution") -> None:
    from replaybench.cli.dry_run import show_study
    from replaybench.cli.findings import show_sections, watched
    from replaybench.experiments.findings import train_design

    if context.params["dry_run"]:
        show_study(study, execution)
        return
    design = study.checked_design(execution)
    with watched() as watch:
        findings = train_design(design, execution, _command(context), watch=watch)
    if findings.results:
        show_sections(findings.plan, findings.results)
    if findings.out_of_time:
        print("The budget ran out; repeat the command to carry on.")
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
