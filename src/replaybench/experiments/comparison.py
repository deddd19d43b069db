"""The design behind `compare`: methods and strategies beside random replay."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from replaybench.analysis.plan import Sweep
from replaybench.errors import ReplayBenchError
from replaybench.experiments.design import ArmDesign, Design, SectionDesign
from replaybench.experiments.designer import Designer
from replaybench.experiments.procedure import Procedure
from replaybench.methods.table import Method
from replaybench.selection.strategies import BOTH_WAYS, RECIPES, is_control
from replaybench.settings.presets import PRESETS
from replaybench.spec import checked
from replaybench.training.run import Run

_POLICIES = ("random", "min-logit-distance", "min-confidence", "min-margin", "max-loss", "max-time", "min-replays")
_BY_LOSS = ("random", "loss:hard", "loss:easy", "mir")
EVERY_STRATEGY = [
    full for name in RECIPES for full in ([f"{name}:hard", f"{name}:easy"] if name in BOTH_WAYS else [name])
]
_FIRST_PAPERS = EVERY_STRATEGY[: EVERY_STRATEGY.index("placebo") + 1]

log = logging.getLogger("replaybench")


def design_comparison(
    designer: Designer,
    settings: Mapping[str, Any],
    seeds: Any,
    controls: bool,
    omega: bool | None,
    procedure: Procedure,
) -> Design[Run]:
    procedure.refuse_if_set(settings)
    swept = [{name: value} for name, values in procedure.sweep.items() for value in values]
    sections = [_section(designer, {**settings, **own}, seeds, controls, omega, procedure) for own in swept or [{}]]
    name = " and ".join(dict.fromkeys(section.title for section in sections))
    for section, own in zip(sections, swept, strict=False):
        [(setting, value)] = own.items()
        section.sweep = Sweep(title=f"{name} by {setting}", setting=setting, value=str(value))
        section.title += f", {setting}={value}"
    return Design(f"Replay on {name}", "", sections, procedure.budget, procedure.labels)


def _section(
    designer: Designer,
    settings: Mapping[str, Any],
    seeds: Any,
    controls: bool,
    omega: bool | None,
    procedure: Procedure,
) -> SectionDesign[Run]:
    shared = {name: value for name, value in settings.items() if value is not None}
    selects, methods = (listed_values(shared.pop(name, None), name) for name in ("select", "method"))
    if "seed" in shared and not isinstance(seeds, int | str | None):
        raise ReplayBenchError("give a first seed or a list of seeds, not both")
    first_seed = checked({"seed": shared.get("seed", 0)})["seed"]
    recipe = PRESETS.get(shared.get("preset", ""))
    if recipe and recipe.method and not selects and not methods:
        # A recipe on its own is a contender; the baseline stays plain.
        arms = [ArmDesign("random", designer.run_for(shared | {"preset": None}))]
        arms.append(
            ArmDesign(f"preset {shared['preset']}", designer.run_for(shared, label=f"preset {shared['preset']}"))
        )
    else:
        methods = methods or ([recipe.method] if recipe and recipe.method else [])
        arms = _arms(designer, shared, selects, methods)
    if "control" in shared and not any(arm.run.spec.control for arm in arms):
        raise ReplayBenchError("the setting control has no effect without a strategy other than random")
    dataset = arms[0].run.dataset
    seeds = (3 if dataset.kind == "puzzles" else 20) if seeds is None else seeds
    return designer.section(dataset.name, seeds, arms, arms[0].label, shared, controls, omega, procedure, first_seed)


def _arms(designer: Designer, shared: dict[str, Any], selects: list[Any], methods: list[Any]) -> list[ArmDesign]:
    """The baseline comes first, and is added if it was not asked for."""
    replaying = [method for method in methods if designer.maker.method(method, shared).replays]
    if selects and methods and not any(designer.maker.method(method, shared).takes_a_strategy for method in methods):
        raise ReplayBenchError(f"--select has no effect with method {methods[0]}")
    # Strategies that choose among generated samples are compared with a random choice of those.
    sources = {designer.maker.method(method, shared).source for method in replaying}
    base_method = replaying[0] if sources == {"generator"} else "replay"
    [baseline] = _runs_of(designer, shared, base_method, [])
    if not selects and not methods and baseline.dataset.target != "class":
        selects = list(_BY_LOSS)
    elif not selects and not methods:
        selects = list(_POLICIES if baseline.dataset.kind == "puzzles" else _FIRST_PAPERS)
    elif selects == ["all"]:
        selects = [select for select in EVERY_STRATEGY if _applies(designer, shared, replaying or ["replay"], select)]
    runs = [run for method in methods or ["replay"] for run in _runs_of(designer, shared, method, selects)]
    if not any(run.id == baseline.id for run in runs):
        runs.append(baseline)
    runs.sort(key=lambda run: run.id != baseline.id)
    return [ArmDesign(numbered_label(run, runs), run) for run in runs]


def _applies(designer: Designer, shared: dict[str, Any], methods: list[Any], select: str) -> bool:
    try:
        for method in methods:
            _runs_of(designer, shared, method, [select])
    except ReplayBenchError as reason:
        log.info("%s is left out: %s", select, reason.__cause__ or reason)  # The cause does not name the arm again.
        return False
    return True


def numbered_label(run: Run, runs: list[Run]) -> str:
    """Lambdas, and partials of one function, share a name."""
    namesakes = list(dict.fromkeys(other.id for other in runs if label_of(other) == label_of(run)))
    return label_of(run) + f" #{namesakes.index(run.id) + 1}" * (len(namesakes) > 1)


def _runs_of(designer: Designer, shared: dict[str, Any], method: Any, selects: list[Any]) -> list[Run]:
    if not designer.maker.method(method, shared).takes_a_strategy:
        return [designer.run_for(shared, {"method": method}, arm_name(_name_of(method), None))]
    uncontrolled = shared | {"control": None}
    return [
        designer.run_for(
            uncontrolled if is_control(select) else shared,
            {"method": method, "select": select},
            arm_name(_name_of(method), _name_of(select)),
        )
        for select in selects or ["random"]
    ]


def _name_of(part: Any) -> str:
    if isinstance(part, tuple):
        return ":".join(map(_name_of, part))
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def arm_name(method: str, select: str | None) -> str:
    if method in RECIPES:  # Such as mir, which is a strategy's name too.
        return f"method {method}"
    return f"{method} {select or 'random'}".removeprefix("replay ").removesuffix(" random")


def label_of(run: Run) -> str:
    return ", ".join(filter(None, [arm_name(run.spec.method, run.spec.select), run.spec.control]))


def listed_values(value: Any, name: str) -> list[Any]:
    if value is None:
        return []
    values: Sequence[Any] = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
    # A tuple that starts with a function is one strategy with its suffixes.
    with_suffixes = isinstance(value, tuple) and value and callable(value[0]) and isinstance(value[-1], str)
    if callable(value) or isinstance(value, Method) or with_suffixes:
        values = [value]
    if not isinstance(values, list | tuple) or not values or "" in values:
        raise ReplayBenchError(f"{name} should be a list of names, not {value!r}")
    return list(values)
