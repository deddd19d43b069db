"""The design behind `judge`: arms of a user's own training function."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.design import ArmDesign, Design, SectionDesign
from replaybench.experiments.procedure import Procedure, is_automatic, seed_list
from replaybench.running.judged_run import RESERVED, JudgedRun, JudgedSpec
from replaybench.running.user_code import from_callable
from replaybench.settings.limits import refuse_absurd
from replaybench.spec import checked


def design_judgement(
    train: Callable[..., Any],
    arms: Mapping[str, Mapping[str, Any]],
    *,
    baseline: str | None,
    seeds: Any,
    metric: str,
    higher_is_better: bool,
    threads: int,
    procedure: Procedure,
) -> Design[JudgedRun]:
    if not callable(train):
        raise ReplayBenchError(f"train should be a function of a seed and an arm's arguments, not {train!r:.60}")
    if not isinstance(arms, Mapping) or not arms or not all(isinstance(label, str) and label for label in arms):
        raise ReplayBenchError('arms should map labels to arguments, as in {"mine": {"rate": 2}, "random": {}}')
    if not isinstance(metric, str) or not isinstance(higher_is_better, bool):
        raise ReplayBenchError("metric should be a name that train returns, and higher_is_better True or False")
    baseline = next(iter(arms)) if baseline is None else baseline
    if not isinstance(baseline, str) or baseline not in arms:
        raise unknown_name("baseline", baseline, arms)
    refuse_absurd(given := checked({"threads": threads}))
    spec = JudgedSpec(seed=0, threads=given.get("threads", 1))
    runs = [_run(train, label, arms[label], spec) for label in sorted(arms, key=lambda label: label != baseline)]
    name = getattr(train, "__name__", type(train).__name__)
    section = SectionDesign(
        title=f"Arms of {name}",
        seeds=seed_list(seeds),
        arms=[ArmDesign(run.label, run) for run in runs],
        baseline=baseline,
        automatic=is_automatic(seeds),
        metric=metric,
        higher_is_better=higher_is_better,
        within=procedure.within or 0,  # The metric's unit is unknown, so there is no default margin.
    )
    return Design(section.title, "", [section], procedure.budget)


def _run(train: Callable[..., Any], label: str, arguments: Mapping[str, Any], spec: JudgedSpec) -> JudgedRun:
    if not isinstance(arguments, Mapping):
        raise ReplayBenchError(f"the arm {label} should be a dict of arguments, not {arguments!r:.60}")
    if name := next((name for name in arguments if name in RESERVED), None):
        raise ReplayBenchError(f"the arm {label} cannot have an argument called {name}, which a run's record uses")
    try:
        inspect.signature(train).bind(0, **arguments)
    except (TypeError, ValueError) as error:
        raise ReplayBenchError(f"cannot call train(seed, **arm) for the arm {label}: {error}") from error
    function = from_callable(partial(train, **dict(sorted(arguments.items()))))
    plain = {name: _plain(value) for name, value in arguments.items()}
    return JudgedRun(label, plain, replace(function, paths=(*function.paths, *_folders_in(plain))), spec)


def _folders_in(value: Any) -> list[str]:
    """The folders that an arm's arguments name, since files that C code opens there cannot be watched.

    Text such as "/" or "." is unlikely to be meant as a folder.
    """
    if isinstance(value, list | dict):
        return [path for each in (value.values() if isinstance(value, dict) else value) for path in _folders_in(each)]
    return [value] if isinstance(value, str) and value.strip("./") and os.path.isdir(value) else []  # noqa: PTH112


def _plain(value: Any) -> Any:
    """The value in a form that JSON can hold. An object that has none is replaced by its name."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if getattr(value, "shape", None) == ():
        return _plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if hasattr(value, "__fspath__") else getattr(value, "__name__", type(value).__name__)
