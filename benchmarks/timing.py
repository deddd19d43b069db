"""Taking timings in turns, so that a change in the machine's speed hits all contenders alike."""

from collections.abc import Callable, Mapping
from statistics import median


def in_turns(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each contender's own measurements."""
    turns = [{name: measure() for name, measure in contenders.items()} for _ in range(repeats)]
    return {name: median(turn[name] for turn in turns) for name in contenders}


def show(work: str, figures: str, value: float, at_least: float | None = None, at_most: float | None = None) -> None:
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"{at_least} or more" if at_least else f"{at_most} or less" if at_most else ""
    print(
        f"| {work} | {figures} | {value:.2f} | {target} | {'' if not target else 'met' if met else 'MISSED'} |",
        flush=True,
    )
