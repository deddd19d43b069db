"""The commands, for Python callers. Any setting can be given as a keyword."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaybench.analysis.results import Result, flat_record
from replaybench.errors import ReplayBenchError
from replaybench.experiments.comparison import design_comparison
from replaybench.experiments.design import Design
from replaybench.experiments.designer import Designer
from replaybench.experiments.findings import report_on, train_design, train_one
from replaybench.experiments.study import open_study
from replaybench.running.execution import Execution

Out = str | os.PathLike[str] | None


def run(*, out: Out = None, save_model: bool = False, **settings: Any) -> Result:
    """One run, as the dictionary that its JSON file holds. Without `out`, nothing is kept."""
    with _folder(out, save_model) as folder:
        return train_one(settings, Execution(folder, jobs=1, save_model=save_model), raises=True)


def compare(
    select: Any = None,
    *,
    seeds: int | Sequence[int] | None = None,
    controls: bool = False,
    omega: bool | None = None,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    shard: str | None = None,
    save_model: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Strategies beside random replay, as a flat record per run for `pandas.DataFrame`. `out` gets the report."""
    designer, settings = Designer(), settings | {"select": select}
    design = design_comparison(designer, settings, seeds, controls, omega)
    call = _call("compare", settings | {"seeds": seeds, "controls": controls or None, "omega": omega})
    with _folder(out, save_model) as folder:
        return _records(designer, design, Execution(folder, jobs, dask, shard, save_model), call, out is not None)


def study(
    name_or_file: str | os.PathLike[str],
    *,
    quick: bool = False,
    only: str | None = None,
    seeds: int | Sequence[int] | None = None,
    out: Out = None,
    jobs: int | None = None,
    dask: Any = None,
    shard: str | None = None,
    save_model: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """A named study or a study file, as a flat record per run. Settings given here win over the file's."""
    designer, name = Designer(), os.fspath(name_or_file)
    design = open_study(name, settings, seeds, quick, only).design(designer)
    call = _call("study", settings | {"quick": quick or None, "only": only, "seeds": seeds}, name)
    with _folder(out, save_model) as folder:
        return _records(designer, design, Execution(folder, jobs, dask, shard, save_model), call, out is not None)


@contextmanager
def _folder(out: Out, save_model: bool) -> Iterator[Path]:
    if out is not None:
        yield Path(out)
        return
    if save_model:
        raise ReplayBenchError("save_model needs out=, a folder to save in")
    with tempfile.TemporaryDirectory(prefix="replaybench-") as scratch:
        yield Path(scratch)


def _records(
    designer: Designer, design: Design, execution: Execution, call: str, with_report: bool
) -> list[dict[str, Any]]:
    findings = train_design(designer, design, execution, call)
    if findings.results and with_report:
        report_on(findings.plan, execution.out)
    if findings.failures:
        raise ReplayBenchError("; ".join(findings.failure_lines()))
    return [flat_record(result) for result in findings.results.values()]


def _call(function: str, settings: dict[str, Any], *positional: str) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            parts = ", ".join(map(shown, value))
            return f"[{parts}]" if isinstance(value, list) else f"({parts})"
        if isinstance(value, str | int | float | range | os.PathLike):
            return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
        return getattr(value, "__name__", "...")

    keywords = [f"{name}={shown(value)}" for name, value in settings.items() if value is not None]
    return f"replaybench.{function}({', '.join([*map(repr, positional), *keywords])})"
