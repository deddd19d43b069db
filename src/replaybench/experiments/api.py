"""The commands, for Python callers. Any setting can be given as a keyword."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from replaybench.analysis.caveats import cautions
from replaybench.analysis.exports import arm_records
from replaybench.analysis.results import Result, flat_record
from replaybench.analysis.summary import summarise, summarise_tables
from replaybench.errors import ReplayBenchError, check_type, unknown_name
from replaybench.experiments import recommendation
from replaybench.experiments.comparison import comparison_study
from replaybench.experiments.findings import Findings, report_on, train_design, train_one
from replaybench.experiments.judging import design_judgement
from replaybench.experiments.procedure import procedure_from, seconds_in
from replaybench.experiments.study import open_study
from replaybench.running.execution import Execution

Out = str | os.PathLike[str] | None
Seeds = int | Sequence[int] | Literal["auto"]
Grid = Mapping[str, Sequence[Any]]


def run(*, out: Out = None, save_model: bool = False, **settings: Any) -> Result:
    """Trains and tests one learner on one stream, with one seed.

    Args:
        out: A folder for the result. A run that is already there is not repeated. Without it, nothing is kept.
        save_model: Also keep the trained model in `out`, for `load_model`.
        **settings: Any settings, such as `data="mnist"`, `select="mir"` or `seed=1`.

    Returns:
        The result, as the dictionary that its JSON file holds. The figures are under `"metrics"`.
    """
    with _execution(out, jobs=1, save_model=save_model) as execution:
        return train_one(settings, execution, raises=True)


def compare(
    select: Any = None,
    *,
    seeds: Seeds | None = None,
    controls: bool = False,
    omega: bool | None = None,
    metric: str | None = None,
    within: float | None = None,
    budget: str | float | None = None,
    tune: Grid | None = None,
    sweep: Grid | None = None,
    bounds: bool | None = None,
    labels: Mapping[str, str] | None = None,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    shard: str | None = None,
    save_model: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Runs each strategy and random replay with the same seeds. Each of these contenders is called an arm.

    Args:
        select: A strategy's name or your own score function, or a list of them.
        seeds: How many seeds each arm gets, a list of seeds, or "auto" to add seeds until each arm is decided.
        controls: Also make the control runs that show where a strategy's gain comes from.
        omega: Whether to add the offline run that the metric omega needs. By default it is added on puzzles.
        metric: What the arms are judged by, such as "accuracy", "steady" or "forgetting".
        within: A smaller difference counts as equal. By default it is 1 point, or 0.01 of a loss.
        budget: With automatic seeds, when to stop: a number of seconds, or a text such as "10m".
        tune: Values to try, as in `{"lr": [0.01, 0.1]}`. Each arm gets the one that is best on validation data.
        sweep: Values of one setting, as in `{"memory": [100, 500]}`. The comparison is repeated for each.
        bounds: For scale, also train without replay, and on all the data so far.
        labels: The names under which the report shows arms, as in `{"entropy:hard": "Entropy"}`.
        out: A folder for the results and the report. Without it, nothing is kept.
        jobs: How many runs to train at once. By default, one for each GPU, or else for each core.
        dask: A Dask client or a scheduler's address, to train on its cluster.
        shard: "i/n" divides the runs into n shares, and trains only the i-th.
        save_model: Also keep each trained model in `out`, for `load_model`.
        **settings: Any settings. Each goes to the arms that can use it.

    Returns:
        A flat record for each run, ready for `pandas.DataFrame`. The verdicts are in the report.

    Raises:
        ReplayBenchError: If the input is bad, or if a run failed. The other runs finish first.
    """
    check_type("preset", settings.get("preset"), str | None, "a name")
    _check_flags(controls=controls, omega=omega, bounds=bounds)
    how: dict[str, Any] = {"metric": metric, "within": within, "budget": budget, "bounds": bounds}
    how |= {"tune": tune, "sweep": sweep, "labels": labels}
    settings = settings | {"select": select}
    built = comparison_study(settings, procedure_from(**how), seeds=seeds, controls=controls, omega=omega)
    call = _call("compare", settings | {"seeds": seeds, "controls": controls or None, "omega": omega} | how)
    with _execution(out, jobs=jobs, dask=dask, shard=shard, save_model=save_model) as execution:
        findings = train_design(built.checked_design(execution), execution, call)
        return _records(findings, report_in=None if out is None else execution.out)


def study(
    name_or_file: str | os.PathLike[str],
    *,
    quick: bool = False,
    only: str | None = None,
    seeds: Seeds | None = None,
    metric: str | None = None,
    within: float | None = None,
    budget: str | float | None = None,
    tune: Grid | None = None,
    sweep: Grid | None = None,
    bounds: bool | None = None,
    labels: Mapping[str, str] | None = None,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    shard: str | None = None,
    save_model: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Runs a whole design of comparisons. What you give here wins over the study's file.

    The arguments from `seeds` to `save_model` are those of `compare`.

    Args:
        name_or_file: A study that `replaybench list` names, or the path of a TOML file.
        quick: Run the study's small form.
        only: Run only the sections whose title matches this text, wholly or else in part.
        **settings: Any settings, for every run.

    Returns:
        A flat record for each run, ready for `pandas.DataFrame`.
    """
    check_type("name_or_file", name_or_file, str | os.PathLike, "a study's name or a path")
    check_type("only", only, str | None, "a section's title")
    _check_flags(quick=quick, bounds=bounds)
    how: dict[str, Any] = {"metric": metric, "within": within, "budget": budget, "bounds": bounds}
    how |= {"tune": tune, "sweep": sweep, "labels": labels}
    name = os.fspath(name_or_file)
    opened = open_study(name, settings, seeds=seeds, quick=quick, only=only, procedure=procedure_from(**how))
    call = _call("study", settings | {"quick": quick or None, "only": only, "seeds": seeds} | how, name)
    with _execution(out, jobs=jobs, dask=dask, shard=shard, save_model=save_model) as execution:
        findings = train_design(opened.checked_design(execution), execution, call)
        return _records(findings, report_in=None if out is None else execution.out)


def judge(
    train: Callable[..., Mapping[str, Any]],
    arms: Mapping[str, Mapping[str, Any]],
    *,
    baseline: str | None = None,
    seeds: Seeds = 10,
    metric: str = "accuracy",
    higher_is_better: bool = True,
    within: float | None = None,
    budget: str | float | None = None,
    threads: int = 1,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    shard: str | None = None,
) -> list[dict[str, Any]]:
    """Runs your own training code for each arm and seed, and judges each arm against the baseline.

    The arguments `jobs`, `dask` and `shard` are those of `compare`.

    Args:
        train: It is called as `train(seed, **arm)`, and returns a dict of numbers.
        arms: Each arm's name, with the keywords that `train` gets for it.
        baseline: The name of the arm that the others are compared with. By default it is the first.
        seeds: How many seeds each arm gets, a list of seeds, or "auto" to add seeds until each arm is decided.
        metric: The key of the number that the arms are judged by.
        higher_is_better: Set this to False for a loss or an error.
        within: A smaller difference counts as equal, in the metric's units. Without it, no arm is called equal.
        budget: With automatic seeds, when to stop: a number of seconds, or a text such as "10m".
        threads: How many CPU threads each call uses.
        out: A folder for the results and the report. A repeated call skips the runs that have finished there.

    Returns:
        A flat record for each run, ready for `pandas.DataFrame`. The verdicts are in the report.
    """

    def refuse_other_metrics(findings: Findings) -> None:
        for result in findings.results.values():
            if result["metrics"] and metric not in result["metrics"]:
                raise unknown_name("metric", metric, result["metrics"])

    procedure = procedure_from(within=within, budget=budget)
    how: dict[str, Any] = {"baseline": baseline, "seeds": seeds, "metric": metric, "higher_is_better": higher_is_better}
    design = design_judgement(train, arms, threads=threads, procedure=procedure, **how)
    call = _call("judge", {"arms": arms, **how, "within": within, "budget": budget, "threads": threads}, train)
    with _execution(out, jobs=jobs, dask=dask, shard=shard) as execution:
        findings = train_design(design, execution, call, watch=refuse_other_metrics)
        return _records(findings, report_in=None if out is None else execution.out)


def recommend(
    select: Any = None,
    *,
    budget: str | float = recommendation.DEFAULT_BUDGET,
    metric: str | None = None,
    within: float | None = None,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Finds out what to replay on your data, by trying the likely choices and testing them on validation data.

    The arguments `out`, `jobs` and `dask` are those of `compare`.

    Args:
        select: The strategies to try. By default, those that suit the problem.
        budget: When to stop: a number of seconds, or a text such as "10m".
        metric: What the contenders are judged by. A language model is always judged by its forgetting first.
        within: A smaller difference counts as equal. For a language model, the most forgetting that you accept.
        **settings: Any settings, such as `data` and `encoder`.

    Returns:
        A dict with the `choice`, whether that is `decided`, its `reason`, the `settings` that give it, and a record
            for each contender in `arms`. If it is not decided, the choice is only a place to start.
    """
    settings = settings | {"select": select}
    procedure = procedure_from(metric=metric, within=within, budget=seconds_in(budget))
    call = _call("recommend", settings | {"budget": budget, "metric": metric, "within": within})
    with _execution(out, jobs=jobs, dask=dask) as execution:
        advice, arms = recommendation.recommend(settings, procedure, execution, call), []
        if advice.findings:
            _records(advice.findings, report_in=None if out is None else execution.out)
            arms = arm_records(*summarise(advice.findings.plan, advice.findings.results))
    return {
        "choice": advice.choice,
        "decided": advice.is_decided,
        "reason": advice.reason,
        "settings": advice.settings,
        "arms": arms,
    }


def _check_flags(**flags: object) -> None:
    """Refuses text for a flag, since "false" would count as true."""
    for name, flag in flags.items():
        check_type(name, flag, int | np.integer | np.bool_ | None, "True or False")


@contextmanager
def _execution(out: Out, save_model: bool = False, **where: Any) -> Iterator[Execution]:
    """Without `out`, results go to a folder that is deleted afterwards."""
    check_type("out", out, str | os.PathLike | None, "a folder's path")
    _check_flags(save_model=save_model)
    if out is not None:
        yield Execution(Path(out), save_model=save_model, **where)
        return
    if save_model:
        raise ReplayBenchError("save_model needs out=, a folder to save in")
    with tempfile.TemporaryDirectory(prefix="replaybench-") as scratch:
        yield Execution(Path(scratch), **where)


def _records(findings: Findings, report_in: Path | None) -> list[dict[str, Any]]:
    for sections in summarise_tables(findings.plan, findings.results):
        for sentence in cautions(sections):
            logging.getLogger("replaybench").warning("%s", sentence)
    if findings.results and report_in:
        report_on(findings.plan, report_in)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    return [flat_record(result) for result in findings.compared()]


def _call(function: str, settings: dict[str, Any], *positional: Any) -> str:
    keywords = [f"{name}={_as_python(value)}" for name, value in settings.items() if value is not None]
    return f"replaybench.{function}({', '.join([*map(_as_python, positional), *keywords])})"


def _as_python(value: Any) -> str:
    """The value as it would be typed in a call. A function is shown by its name, and data as an ellipsis."""
    if isinstance(value, list | tuple):
        parts = ", ".join(map(_as_python, value))
        return f"[{parts}]" if isinstance(value, list) else f"({parts})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {_as_python(each)}' for key, each in value.items())}}}"
    if isinstance(value, str | int | float | range | os.PathLike | None):
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return getattr(value, "__name__", "...")
