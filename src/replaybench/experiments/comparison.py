"""The study that `compare` runs: methods and strategies beside random replay."""

from collections.abc import Mapping, Sequence
from typing import Any

from replaybench.errors import ReplayBenchError
from replaybench.experiments.designer import Arms, Designer, Outline, full_label, labels_of, short_label
from replaybench.experiments.procedure import Procedure
from replaybench.experiments.study import Study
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


def comparison_study(
    settings: Mapping[str, Any], procedure: Procedure, *, seeds: Any, controls: bool, omega: bool | None
) -> Study:
    """One section, or one for each value of a sweep."""
    procedure.refuse_if_set(settings)
    designer = Designer()
    swept = [(setting, value) for setting, values in procedure.sweep.items() for value in values]
    variants = [{**settings, setting: value} for setting, value in swept] or [dict(settings)]
    outlines = [_outline(designer, variant, procedure, seeds, controls=controls, omega=omega) for variant in variants]
    name = " and ".join(dict.fromkeys(outline.title for outline in outlines))
    if swept:
        outlines = [outline.as_column(name, *column) for outline, column in zip(outlines, swept, strict=True)]
    return Study(f"Replay on {name}", outlines, procedure, designer)


def _outline(designer: Designer, settings: dict[str, Any], procedure: Procedure, seeds: Any, **extras: Any) -> Outline:
    shared = {name: value for name, value in settings.items() if value is not None}
    selects, methods = (listed_values(shared.pop(name, None), name) for name in ("select", "method"))
    if "seed" in shared and not isinstance(seeds, int | str | None):
        raise ReplayBenchError("give a first seed or a list of seeds, not both")
    first_seed = checked({"seed": shared.get("seed", 0)})["seed"]
    recipe = PRESETS.get(shared.get("preset", ""))
    if recipe and recipe.method and not selects and not methods:
        # A preset that defines a whole learner is compared with plain random replay, which does not use it.
        arms: Arms = {"random": {"preset": None}, full_label({"preset": shared["preset"]}): {}}
    else:
        arms = _arms(designer, shared, selects, methods or ([recipe.method] if recipe and recipe.method else []))
    baseline = next(iter(arms))
    dataset = designer.run_for(shared, arms[baseline]).dataset
    if "control" in shared and not any(designer.run_for(shared, arms[label], label).spec.control for label in arms):
        raise ReplayBenchError("the setting control has no effect without a strategy other than random")
    if seeds is None:
        seeds = 3 if dataset.kind == "puzzles" else 20
    title = shared.get("protocol") if "protocol" in shared and "data" not in shared else dataset.name
    return Outline(str(title), shared, arms, seeds, procedure, baseline=baseline, first_seed=first_seed, **extras)


def _arms(designer: Designer, shared: dict[str, Any], selects: list[Any], methods: list[Any]) -> Arms:
    """The baseline comes first, and is added if it was not asked for."""

    def arms_of(methods: list[Any], selects: list[Any]) -> list[dict[str, Any]]:
        arms = []
        for method in methods:
            if not designer.maker.method(method, shared).takes_a_strategy:
                arms.append({"method": method})
                continue
            for select in selects or ["random"]:
                # A shared control is not for random replay or the placebo, which are controls themselves.
                arms.append({"method": method, "select": select} | ({"control": None} if is_control(select) else {}))
        return arms

    def run_of(arm: dict[str, Any]) -> Run:
        return designer.run_for(shared, arm, short_label(arm["method"], arm.get("select")))

    replaying = [method for method in methods if designer.maker.method(method, shared).replays]
    if selects and methods and not any(designer.maker.method(method, shared).takes_a_strategy for method in methods):
        raise ReplayBenchError(f"--select has no effect with method {methods[0]}")
    # Strategies that choose among generated samples are compared with a random choice of those.
    sources = {designer.maker.method(method, shared).source for method in replaying}
    [baseline] = arms_of(replaying[:1] if sources == {"generator"} else ["replay"], [])
    plain = run_of(baseline)
    if not selects and not methods and not plain.target.has_classes:
        selects = list(_BY_LOSS)
    elif not selects and not methods:
        selects = list(_POLICIES if plain.dataset.kind == "puzzles" else _FIRST_PAPERS)
    elif selects == ["all"]:
        tried = replaying or ["replay"]
        selects = [select for select in EVERY_STRATEGY if designer.can_run(shared, arms_of(tried, [select]), select)]
    arms = arms_of(methods or ["replay"], selects)
    runs = [run_of(arm) for arm in arms]
    if not any(run.id == plain.id for run in runs):
        arms, runs = [baseline, *arms], [plain, *runs]
    labels = labels_of(runs)
    if twice := next((label for place, label in enumerate(labels) if label in labels[:place]), None):
        raise ReplayBenchError(f"{twice} is listed twice")
    first = next(label for label, run in zip(labels, runs, strict=True) if run.id == plain.id)
    return {first: baseline} | dict(zip(labels, arms, strict=True))


def listed_values(value: Any, name: str) -> list[Any]:
    """The strategies or methods in a list, in text with commas, or given alone."""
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
