"""The figures in the manual's sentences. Each phrase below stands in a page, and gets its numbers from the packs.

Words such as "beats" are not rewritten, so read a sentence again whenever its numbers change.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

from results import tables

_PLACEHOLDER = re.compile(r"\{.*?\}")
_NUMBER = r"(-?\d+(?:\.\d+)?)"


def level(pack: str, label: str, metric: str = "accuracy", section: int = 0) -> float:
    """An arm's mean, as a percentage."""
    return 100 * tables.arm(tables.section(pack, section), label).estimates[metric].mean


def lead(pack: str, first: str, second: str = "random", metric: str = "accuracy", section: int = 0) -> float:
    """In points, and paired by seed."""
    summary = tables.section(pack, section)
    difference = tables.paired(tables.arm(summary, first), tables.arm(summary, second), metric)
    assert difference is not None
    return 100 * difference.mean


def _ratio(pack: str, first: str, second: str, metric: str) -> float:
    return level(pack, first, metric) / level(pack, second, metric)


def _hard_gain() -> list[float]:
    return [lead("mnist-headline", "entropy:hard")]


def _easy_loss() -> list[float]:
    return [lead("mnist-headline", "random", "entropy:easy")]


def _placebo_gain() -> list[float]:
    return [lead("cifar10-paper", "placebo, updating batch norm", metric="steady_accuracy")]


def _just_learned(pack: str, label: str, first_task: int = 0) -> float:
    """The mean accuracy on a task straight after it."""
    matrices = [run["accuracy_matrix"] for run in tables.arms_in(tables.sections(pack))[label].runs]
    return 100 * mean(matrix[task][task] for matrix in matrices for task in range(first_task, len(matrix)))


def _replays_lead_on_puzzles() -> list[float]:
    return [round(mean(lead("raven-forgetting", "random", rival) for rival in tables.WITHOUT_REPLAY), -1)]


def _changed(label: str) -> list[float]:
    return [level("tuning-banking77", label, "changed")]


def _published_rows() -> list[float]:
    """How many have an aim, how many meet it, how many lie that near with or without one, and how many there are."""
    gaps = [
        (summary.title.endswith("with an aim"), abs(each.estimates["accuracy"].mean - each.paper["accuracy"]))
        for summary in tables.sections("published")
        for each in summary.arms
    ]
    near = [has_aim for has_aim, gap in gaps if gap <= tables.AIM]
    return [sum(has_aim for has_aim, _ in gaps), sum(near), len(near), len(gaps)]


PHRASES: dict[str, Callable[[], Sequence[float]]] = {
    "beats random replay by about {:.0f} points": _hard_gain,
    "surest of loses about {:.0f}": _easy_loss,
    "That alone gains {:.0f} points": _placebo_gain,
    "batch norm's statistics, gains {:.0f}": _placebo_gain,
    "it leads by {:.0f} points, which five seeds": lambda: [
        lead("cifar10-paper", "bald:hard", metric="steady_accuracy", section=1)
    ],
    "replay ends about {:.0f} points above": _replays_lead_on_puzzles,
    "[gains about {:.0f} points](#raven)": _replays_lead_on_puzzles,
    "replay is [about {:.0f} points](#raven)": _replays_lead_on_puzzles,
    "replay gains {:.0f} points": lambda: [lead("raven-rel-base", "random", "finetune", section=1)],
    "it has {:.0f}% on it, where random replay has {:.0f}%": lambda: [
        _just_learned("raven-rel-base", label, first_task=1) for label in ("finetune", "random")
    ],
    "changed {:.0f}% of a": partial(_changed, "plain"),
    "written itself, {:.0f}% changed": partial(_changed, "self-replay"),
    "and self-replay {:.0f}%": partial(_changed, "self-replay"),
    "where {:.0f}% of those to people's requests had": partial(_changed, "self-replay"),
    "{:.0f}% of the answers still changed": partial(_changed, "self-replay"),
    "loss was {:.0f}% higher, and training took about {:.1f} times as long": lambda: [
        100 * _ratio("tuning-banking77", "self-replay", "plain", "new_loss") - 100,
        _ratio("tuning-banking77", "self-replay", "plain", "seconds"),
    ],
    "ends {:.0f} points behind": lambda: [lead("mnist-generators", "random", "wgan-gp")],
    "and takes {:.0f} times the FLOPs": lambda: [_ratio("mnist-generators", "wgan-gp", "random", "flops")],
    "gains {:.0f} points on MNIST and {:.0f} on CIFAR-10": lambda: [
        lead("best", "preset best", section=section) for section in (1, 0)
    ],
    "reaches {:.1f}% on CIFAR-10 and {:.1f}% on MNIST": lambda: [
        level("best", "preset best", section=section) for section in (0, 1)
    ],
    "Of the {:.0f} rows that have an aim, {:.0f} meet it, and {:.0f} of all {:.0f} rows": _published_rows,
    "the difficult samples forget {:.0f} points less, and with entropy {:.0f} more": lambda: [
        lead("cifar10-paper", "bald:easy", "bald:hard", "forgetting", section=7),
        lead("cifar10-paper", "entropy:hard", "entropy:easy", "forgetting", section=5),
    ],
    "has {:.0f}% on that task and `entropy:easy` {:.0f}%, where random replay has {:.0f}%": lambda: [
        _just_learned("cifar10-paper", label) for label in ("bald:hard", "entropy:easy", "random")
    ],
    "down to {:.0f}% in a run of `mir`": lambda: [
        100 * min(run["metrics"]["accuracy"] for run in tables.arm(tables.section("mnist-headline"), "mir").runs)
    ],
}


def pattern_of(phrase: str) -> re.Pattern[str]:
    """Matches the phrase with any numbers, wherever its line is broken."""
    around = (re.escape(text).replace(r"\ ", r"\s+") for text in _PLACEHOLDER.split(phrase))
    return re.compile(_NUMBER.join(around))


def with_todays_figures(page: str) -> str:
    for phrase in PHRASES:
        page = pattern_of(phrase).sub(partial(_rewritten, phrase), page)
    return page


def _rewritten(phrase: str, found: re.Match[str]) -> str:
    pieces, done = [], found.start()
    for group, (style, value) in enumerate(zip(_PLACEHOLDER.findall(phrase), PHRASES[phrase](), strict=True), start=1):
        pieces += [found.string[done : found.start(group)], style.format(value)]
        done = found.end(group)
    return "".join([*pieces, found.string[done : found.end()]])
