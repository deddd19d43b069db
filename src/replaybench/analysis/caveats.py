"""What a table's verdicts rest on, and what they cannot show."""

from collections.abc import Sequence

from replaybench.analysis.arms import unlike_hardware
from replaybench.analysis.statistics import unseen_share
from replaybench.analysis.summary import SectionSummary
from replaybench.analysis.text import counted, listed, settings_text, single
from replaybench.analysis.verdicts import MORE_TEST_DATA


def cautions(sections: Sequence[SectionSummary]) -> list[str]:
    """What went wrong, or needs the user to act. `sections` are those of one table."""
    places: dict[str, list[str]] = {}
    for find in (_mixed_hardware, _outliers, _edges, _too_little_test_data):
        for section in sections:
            places.setdefault(find(section), []).append(str(section.sweep or ""))
    return [f"{', '.join(sweeps)}: {sentence}".removeprefix(": ") for sentence, sweeps in places.items() if sentence]


def basis(sections: Sequence[SectionSummary]) -> str:
    """What the intervals and tests cover."""
    first = sections[0]
    differences = [labelled for section in sections for labelled in section.differences.items()]
    arms = [arm for section in sections for arm in section.arms]
    levels = [(arm.label, level) for arm in arms if (level := arm.estimates.get(arm.metric.name))]
    if not levels:
        return ""
    without = list(dict.fromkeys(label for label, estimate in (*levels, *differences) if not estimate.items))
    if first.metric.is_users:
        sentences = ["Intervals and tests cover seeds alone, not the choice of test data."]
    elif not any(level.items for _, level in levels):
        sentences = ["Intervals and tests cover seeds alone, as these results do not hold each test item's outcome."]
    else:
        sentences = [f"Intervals and tests cover both seeds and {_test_items(sections)}."]
        if any("groups" in run.get("items", ()) for arm in first.arms for run in arm.runs):
            sentences.append("Test items of one group, and copies of one item, count as a single item.")
        if without:
            sentences.append(f"For {listed(without)} they cover seeds alone: some results lack each item's outcome.")
    if any(difference.sequential for _, difference in differences):
        sentences.append("The differences have wider intervals, which allow for a look after every seed.")
    if any(len({len(arm.finished) for arm in each.arms if arm.finished and not arm.bound}) > 1 for each in sections):
        sentences.append(
            "Some arms have more seeds than others, so a difference need not be the gap between two means."
        )
    if differences:
        seeds = min(difference.n for _, difference in differences)
        sentences.append(
            f"With {counted(seeds, 'seed')}, an occasional collapse can go unseen, "
            f"even one that happens in {unseen_share(seeds):.0%} of runs."
        )
    return " ".join(sentences)


def _test_items(sections: Sequence[SectionSummary]) -> str:
    runs = (run for section in sections for arm in section.arms for run in arm.runs)
    counts = {sum(task["test"] for task in run["tasks"]) for run in runs}
    noun = "validation item" if sections[0].on_validation else "test item"
    return counted(min(counts), noun) + " or more" * (len(counts) > 1)


def _mixed_hardware(section: SectionSummary) -> str:
    baseline = section.baseline
    mixed = {arm.label: found for arm in section.every_arm if baseline and (found := unlike_hardware(arm, baseline))}
    if not mixed:
        return ""
    kinds = "; ".join(sorted(set.union(*mixed.values())))
    return (
        f"Runs of {listed(list(mixed))} are paired with runs whose hardware differs, or is not recorded ({kinds}). "
        "Rounding alone can change a run by many points, so repeat them on one machine, in a new folder."
    )


def _outliers(section: SectionSummary) -> str:
    found = [
        f"{arm.label} with seed {seed} ({single(value, arm.metric)})"
        for arm in section.arms
        for seed, value in arm.outliers.items()
    ]
    if not found:
        return ""
    return f"These runs did far worse than their arm's others: {', '.join(found)}. The means include them."


def _edges(section: SectionSummary) -> str:
    edges: dict[str, list[str]] = {}
    for arm in section.arms:
        if arm.search and arm.search.at_edge:
            edges.setdefault(settings_text(arm.search.at_edge), []).append(arm.label)
    found = "; ".join(f"{edge} for {listed(labels)}" for edge, labels in edges.items())
    return f"Tuning chose the edge of its grid, so a better value may lie beyond: {found}." if found else ""


def _too_little_test_data(section: SectionSummary) -> str:
    stuck = [arm.label for arm in section.arms if arm.comparison and arm.comparison.reason == MORE_TEST_DATA]
    if not stuck:
        return ""
    cause = f"most of the noise is from having only {_test_items([section])}"
    return f"More seeds are unlikely to decide {listed(stuck)}: {cause}."
