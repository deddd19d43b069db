"""The design behind `compare`: methods and strategies beside random replay."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.experiments.design import Arm, Design, seed_list
from replaybench.experiments.designer import Designer
from replaybench.experiments.jobs import Job
from replaybench.selection.strategies import BOTH_WAYS, RECIPES, is_control
from replaybench.training.methods import METHODS
from replaybench.training.presets import PRESETS
from replaybench.training.spec import checked

_POLICIES = ("random", "min-logit-distance", "min-confidence", "min-margin", "max-loss", "max-time", "min-replays")
EVERY_STRATEGY = [
    full for name in RECIPES for full in ([f"{name}:hard", f"{name}:easy"] if name in BOTH_WAYS else [name])
]
_FIRST_PAPERS = EVERY_STRATEGY[: EVERY_STRATEGY.index("placebo") + 1]

log = logging.getLogger("replaybench")


def design_comparison(
    designer: Designer, settings: Mapping[str, Any], seeds: Any, controls: bool, omega: bool | None
) -> Design:
    shared = {name: value for name, value in settings.items() if value is not None}
    selects, methods = _listed(shared.pop("select", None), "select"), _listed(shared.pop("method", None), "method")
    if "seed" in shared and not isinstance(seeds, int | None):
        raise ReplayBenchError("give a first seed or a list of seeds, not both")
    first_seed = checked({"seed": shared.get("seed", 0)})["seed"]
    recipe = PRESETS.get(shared.get("preset", ""))
    if recipe and recipe.method and not selects and not methods:
        # A recipe on its own is a contender; the baseline stays plain.
        arms = [Arm("random", designer.job(shared | {"preset": None}))]
        arms.append(Arm(f"preset {shared['preset']}", designer.job(shared)))
    else:
        methods = methods or ([recipe.method] if recipe and recipe.method else [])
        arms = _arms(designer, shared, selects, methods)
    if "control" in shared and not any(arm.job.spec.control for arm in arms):
        raise ReplayBenchError("the setting control has no effect without a strategy other than random")
    job = arms[0].job
    seeds = seed_list((3 if job.dataset.kind == "puzzles" else 20) if seeds is None else seeds, first_seed)
    section = designer.section(job.dataset.name, seeds, arms, arms[0].label, shared, controls, omega)
    return Design(f"Replay on {job.dataset.name}", "", [section])


def _arms(designer: Designer, shared: dict[str, Any], selects: list[Any], methods: list[str]) -> list[Arm]:
    """The baseline comes first, and is added if it was not asked for."""
    for method in methods:
        if method not in METHODS:
            raise unknown_name("method", method, METHODS)
    replaying = [method for method in methods if METHODS[method].replays]
    if selects and methods and not replaying:
        raise ReplayBenchError(f"--select has no effect with method {methods[0]}")
    base_method = "replay" if "replay" in replaying or not replaying else replaying[0]
    [baseline] = _jobs_of(designer, shared, base_method, [])
    if not selects and not methods:
        selects = list(_POLICIES if baseline.dataset.kind == "puzzles" else _FIRST_PAPERS)
    elif selects == ["all"]:
        selects = [select for select in EVERY_STRATEGY if _applies(designer, shared, replaying or ["replay"], select)]
    jobs = [job for method in methods or ["replay"] for job in _jobs_of(designer, shared, method, selects)]
    if not any(job.id == baseline.id for job in jobs):
        jobs.append(baseline)
    jobs.sort(key=lambda job: job.id != baseline.id)
    return [Arm(_numbered_label(job, jobs), job) for job in jobs]


def _applies(designer: Designer, shared: dict[str, Any], methods: list[str], select: str) -> bool:
    try:
        for method in methods:
            _jobs_of(designer, shared, method, [select])
    except ReplayBenchError as reason:
        log.info("%s is left out: %s", select, reason)
        return False
    return True


def _numbered_label(job: Job, jobs: list[Job]) -> str:
    """Lambdas, and partials of one function, share a name."""
    namesakes = list(dict.fromkeys(other.id for other in jobs if label_of(other) == label_of(job)))
    return label_of(job) + f" #{namesakes.index(job.id) + 1}" * (len(namesakes) > 1)


def _jobs_of(designer: Designer, shared: dict[str, Any], method: str, selects: list[Any]) -> list[Job]:
    if not METHODS[method].replays:
        return [designer.job(shared, {"method": method})]
    uncontrolled = shared | {"control": None}
    return [
        designer.job(uncontrolled if is_control(select) else shared, {"method": method, "select": select})
        for select in selects or ["random"]
    ]


def label_of(job: Job) -> str:
    spec = job.spec
    if not METHODS[spec.method].replays:
        return spec.method
    words = [spec.select if spec.method == "replay" else f"{spec.method} {spec.select}", spec.control]
    return ", ".join(filter(None, words)).replace("generative random", "generative")


def _listed(value: Any, name: str) -> list[Any]:
    if value is None:
        return []
    values: Sequence[Any] = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    # A tuple that starts with a function is one strategy with its suffixes.
    if callable(value) or (isinstance(value, tuple) and value and callable(value[0]) and isinstance(value[-1], str)):
        values = [value]
    if not isinstance(values, list | tuple) or not values or "" in values:
        raise ReplayBenchError(f"{name} should be a list of names, not {value!r}")
    return list(values)
