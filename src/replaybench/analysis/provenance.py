"""What a section's runs were made with: their settings, tasks and versions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from replaybench.analysis.inferred_plan import settings_of
from replaybench.analysis.results import Result, holds_losses, is_judged
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.tables import TextTable, table_of


def shared_settings(section: SectionSummary) -> dict[str, str]:
    """The baseline's settings or, without one, those on which all arms agree."""
    if section.baseline and section.baseline.runs:
        return _merged(map(settings_of, section.baseline.runs))
    arms = [_merged(map(settings_of, arm.runs)) for arm in section.every_arm if arm.runs]
    return {key: value for key, value in arms[0].items() if all(arm.get(key) == value for arm in arms)} if arms else {}


def differing_settings(section: SectionSummary) -> TextTable | None:
    """For each arm, how it departs from `shared_settings`."""
    shared, rows = shared_settings(section), []
    for arm in section.every_arm:
        settings = _merged(map(settings_of, arm.runs))
        changes = [f"{key} = {value}" for key, value in settings.items() if shared.get(key) != value]
        unused = [key for key in shared if key not in settings]
        if arm.runs and (changes or unused):
            rows.append([arm.label, "; ".join([*changes, *([f"without {', '.join(unused)}"] if unused else [])])])
    return table_of(["Strategy", "Settings"], rows) if rows else None


def tasks_table(section: SectionSummary) -> TextTable | None:
    runs = [run for arm in section.every_arm for run in arm.runs]
    if not runs or is_judged(runs[0]):
        return None
    first = runs[0]
    rows = []
    for number, task in enumerate(first["tasks"], start=1):
        classes = ", ".join(task["classes"])
        name = str(number) if task["name"] == classes and not holds_losses(first) else f"{number}: {task['name']}"
        rows.append([name, classes, f"{task['train']:,}", f"{task['test']:,}"])
    varies = any(run["tasks"] != first["tasks"] for run in runs)
    note = f"These are the tasks of seed {first['spec']['seed']}. Other runs order or split them differently."
    header = ["Task", "Classes", "Training items", "Validation items" if section.on_validation else "Test items"]
    table = table_of(header, rows, numeric=(2, 3))
    shown = [column for column in table.columns if column.heading != "Classes" or not holds_losses(first)]
    return replace(table, columns=shown, notes=[note] if varies else [])


def readings(runs: Iterable[Result]) -> list[tuple[str, list[str], TextTable | None]]:
    """For each data set whose reader had something to say: its name, the notes, and its columns by role."""
    found = []
    for data in {run["data"]["checksum"]: run["data"] for run in runs if not is_judged(run)}.values():
        rows = [[role, ", ".join(names)] for role, names in data["columns"].items()]
        if rows or data["notes"]:
            table = table_of(["Role", "Columns"], rows) if rows else None
            found.append((data["name"], data["notes"], table))
    return found


def environment(section: SectionSummary) -> dict[str, str]:
    runs = sorted((run for arm in section.every_arm for run in arm.runs), key=lambda run: run["spec"]["seed"])
    data = [{} if is_judged(run) else {"data checksum": run["data"]["checksum"][:12]} for run in runs]
    return _merged(
        {"seeds": run["spec"]["seed"], **checksum, **run["versions"]} for run, checksum in zip(runs, data, strict=True)
    )


def _merged(records: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Lists every value that a key takes, so that the reader sees where runs disagree."""
    values: dict[str, dict[str, None]] = {}
    for record in records:
        for key, value in record.items():
            values.setdefault(key, {})[str(value)] = None
    return {key: ", ".join(taken) for key, taken in values.items()}
