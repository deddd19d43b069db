"""A plan for a folder that has none, worked out from its runs' settings."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from replaybench.analysis.identity import ORIGINAL, revisions_for
from replaybench.analysis.measures import metric_for
from replaybench.analysis.plan import Arm, Plan, Section
from replaybench.analysis.results import Result, holds_losses, is_judged
from replaybench.spec import Scope, settings_in

# Runs that differ in these go in separate sections. Only a study can say that it varies the stream on purpose.
_STREAM_SETTINGS = settings_in(Scope.PROBLEM | Scope.STREAM)
_NAMING = ("preset", "method", "select", "select code")
_PLAIN_REPLAY = {"loss": "ce", "keep": "reservoir", "predict": "logits", "updates": 1}

Settings = dict[str, Any]
_Item = TypeVar("_Item")


def plan_of_every_run(stored_plan: Plan | None, results: Mapping[str, Result]) -> Plan:
    """Only the stored plan says whether seeds were automatic and how `judge` compared its runs, so that is kept."""
    stored = stored_plan.sections if stored_plan else []
    plan = plan_from_results({run_id: run for run_id, run in results.items() if not is_judged(run)})
    for section in plan.sections:
        is_uneven = len({len(arm.runs) for arm in section.arms}) > 1  # A sign that seeds were automatic.
        section.sequential = is_uneven or any(planned.sequential for planned in stored)
    judged = [section for section in stored if section.measure.is_users]
    return Plan(title=judged[0].title if judged and not plan.sections else plan.title, sections=plan.sections + judged)


def plan_from_results(results: Mapping[str, Result]) -> Plan:
    """A section per problem and an arm per distinct setting. Only runs that differ in nothing but seed are pooled."""
    ordered = sorted(results.values(), key=lambda run: (run["data"]["name"], run["id"]))
    by_problem = _grouped(ordered, lambda run: _frozen(_problem(run)))
    named = [pair for runs in by_problem for pair in _apart_from_corrected(runs)]
    names, problems = [name for name, _ in named], [runs for _, runs in named]
    titles = _told_apart(names, [_problem(runs[0]) for runs in problems])
    sections = [_section(title, runs) for title, runs in zip(titles, problems, strict=True)]
    data_sets = ", ".join(dict.fromkeys(run["data"]["name"] for run in ordered))
    return Plan(title=f"Runs on {data_sets}" if data_sets else "No runs", sections=sections)


def _apart_from_corrected(runs: list[Result]) -> list[tuple[str, list[Result]]]:
    """Splits off the runs that used a part before it was corrected, so that they are never pooled with later ones."""

    def outdated(run: Result) -> str:
        used = {part: run["revisions"].get(part, 0) for part in revisions_for(run["spec"])}
        return ", ".join(
            f"{part} at revision {number}" for part, number in used.items() if number < newest.get(part, 0)
        )

    newest = dict(sorted(pair for run in runs for pair in run["revisions"].items()))
    groups = sorted(_grouped(runs, outdated), key=lambda group: outdated(group[0]))
    return [(", ".join(filter(None, [group[0]["data"]["name"], outdated(group[0])])), group) for group in groups]


def settings_of(run: Result) -> Settings:
    """The settings that apply to a run, and checksums of the user's code. Runs of one arm agree in all of them."""
    spec = {key: value for key, value in run["spec"].items() if value is not None and key not in ("seed", "root")}
    return spec | {f"{name} code": checksum[:12] for name, checksum in run["code"].items()}


def _departures(settings: Settings) -> Settings:
    """The settings that differ from their original values. Older results lack newer settings, and must still match."""
    return {key: value for key, value in settings.items() if value != ORIGINAL.get(key)}


def _problem(run: Result) -> Settings:
    departures = _departures(settings_of(run))
    stream = {key: departures.get(key, ORIGINAL[key]) for key in _STREAM_SETTINGS}
    return stream | {"task count": len(run["tasks"]), "checksum": run["data"]["checksum"][:12]}


def _section(title: str, runs: list[Result]) -> Section:
    groups = [
        repeat
        for same in _grouped(runs, lambda run: _frozen([_departures(settings_of(run)), run["code"]]))
        for repeat in _one_run_per_seed(same)
    ]
    settings = [settings_of(group[0]) for group in groups]
    random = [arm for arm in settings if _is_random_replay(arm)]
    reference = min(random or settings, key=lambda arm: _unfitness_as_baseline(arm, settings))
    # With two memory sizes of random replay, a bare "random" would not say which one is meant.
    variants = [arm for arm in settings if all(arm.get(key) == reference.get(key) for key in _NAMING)]
    ambiguous = {key for arm in variants for key in _changes(arm, reference)}
    labels = _told_apart([_name(arm, reference, ambiguous) for arm in settings], settings)
    arms, identities = [], list(map(_departures, settings))
    for label, arm, group in zip(labels, settings, groups, strict=True):
        uncontrolled = {key: value for key, value in _departures(arm).items() if key != "control"}
        explains = labels[identities.index(uncontrolled)] if "control" in arm and uncontrolled in identities else None
        arms.append(Arm(label=label, runs=[run["id"] for run in group], explains=explains, control=arm.get("control")))
    baseline = labels[settings.index(reference)] if random else None
    arms.sort(key=lambda arm: (arm.label != baseline, arm.label))
    metric = metric_for(None, holds_losses(runs[0]))
    return Section(title=title, baseline=baseline, arms=arms, metric=metric.name, within=metric.default_within)


def _is_random_replay(settings: Settings) -> bool:
    return settings.get("method") == "replay" and settings.get("select") == "random" and "control" not in settings


def _unfitness_as_baseline(arm: Settings, arms: list[Settings]) -> tuple[bool, int, int]:
    """A sort key. The fairest baseline is not a preset, is most like the other arms, and is otherwise the plainest."""
    return "preset" in arm, sum(len(_changes(arm, other)) for other in arms), len(_changes(arm, _PLAIN_REPLAY))


def _one_run_per_seed(runs: list[Result]) -> list[list[Result]]:
    """A seed that was run twice, say by two versions, must not count as two seeds."""
    by_seed = _grouped(sorted(runs, key=lambda run: run["spec"]["seed"]), lambda run: run["spec"]["seed"])
    if len(by_seed) == len(runs):
        return [[same[0] for same in by_seed]]
    by_version = _grouped(runs, lambda run: _frozen(run["versions"]))
    if len(by_version) > 1:
        return [repeat for same in by_version for repeat in _one_run_per_seed(same)]
    return [[same[turn] for same in by_seed if turn < len(same)] for turn in range(max(map(len, by_seed)))]


def _changes(settings: Settings, reference: Settings) -> Settings:
    return {key: value for key, value in settings.items() if reference.get(key, value) != value}


def _name(settings: Settings, reference: Settings, always: set[str]) -> str:
    if settings.get("preset") not in (None, reference.get("preset")):
        words = [f"preset {settings['preset']}"]
    else:
        method, select = settings.get("method"), settings.get("select")
        words = [str(select if method == "replay" else method)]
        if method != "replay" and select not in (None, "random"):
            words.append(select)
        shown = (always | _changes(settings, reference).keys()) - set(_NAMING)
        words += [f"{key}={value}" for key, value in settings.items() if key in shown]
    return ", ".join([*words, settings["control"]] if "control" in settings else words)


def _told_apart(names: list[str], settings: Sequence[Settings]) -> list[str]:
    """Makes equal names differ, by adding the settings in which their arms differ or else a number."""
    labels = list(names)
    for namesakes in _grouped(range(len(names)), names.__getitem__):
        for key in dict.fromkeys(key for index in namesakes for key in settings[index]):
            clashes = _grouped(namesakes, labels.__getitem__)
            for clash in clashes:
                if len({_frozen(settings[index].get(key)) for index in clash}) > 1:
                    for index in clash:
                        if settings[index].get(key) is not None:
                            labels[index] += f", {key}={settings[index][key]}"
    for clash in _grouped(range(len(labels)), labels.__getitem__):
        for number, index in enumerate(clash[1:], start=2):
            labels[index] += f" (repeat {number})"
    return labels


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _frozen(value: object) -> str:
    return json.dumps(value, sort_keys=True)
