"""A section's verdict in words."""

from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import change, counted, level, listed


def headline(section: SectionSummary) -> str:
    """The section's verdict in a sentence or two."""
    sentences = [_against_baseline(section, section.baseline) if section.baseline else _without_baseline(section)]
    diverged = sum(len(arm.diverged) for arm in section.every_arm)
    missing = sum(arm.missing for arm in section.every_arm)
    if diverged:
        sentences.append(f"{counted(diverged, 'run')} diverged.")
    if missing:
        sentences.append(f"{counted(missing, 'run')} {'is' if missing == 1 else 'are'} missing.")
    if section.on_validation:
        sentences.append("Measured on validation data.")
    return " ".join(sentences)


def _against_baseline(section: SectionSummary, baseline: ArmSummary) -> str:
    metric, comparisons = section.metric, {arm.label: arm.comparison for arm in section.arms if arm.comparison}
    gains = {label: difference.times(metric.sign) for label, difference in section.differences.items()}
    if not gains:
        return _without_baseline(section)
    if all(gain.n == 1 for gain in gains.values()):
        return f"One seed cannot decide whether anything beats {baseline.label}."
    groups: dict[str, list[str]] = {}
    for label in sorted(comparisons, key=lambda label: -gains[label].mean if label in gains else 0):
        groups.setdefault(comparisons[label].short_verdict, []).append(label)
    if better := groups.pop("better", None):
        gain = f"{change(gains[better[0]], metric).removeprefix('+')} {metric.unit}"
        clauses = [
            f"{better[0]} beats {baseline.label} by {gain}"
            if len(better) == 1
            else f"{listed(better)} beat {baseline.label}, led by {better[0]} with {gain}"
        ]
    else:
        clauses = [f"Nothing is shown to beat {baseline.label} in {metric.words}"]
    for verdict in sorted(groups, key=lambda verdict: (verdict != "worse", verdict)):
        clauses.append(f"{listed(groups[verdict])} {'is' if len(groups[verdict]) == 1 else 'are'} {verdict}")
    return "; ".join(clauses) + "."


def _without_baseline(section: SectionSummary) -> str:
    metric, scored = section.metric, [arm for arm in section.arms if arm.finished and not arm.bound]
    if not scored:
        tuned = any(trial.done for arm in section.arms if arm.search for trial in arm.search.trials)
        return "Only tuning runs finished." if tuned else "No run finished."
    # The runs that an arm lost may have been its worst.
    top = max(
        [arm for arm in scored if not arm.diverged] or scored,
        key=lambda arm: metric.sign * arm.estimates[metric.name].mean,
    )
    mean = level(top.estimates[metric.name], metric) + "%" * metric.is_share
    figure = f"{mean} over {counted(len(top.finished), 'finished seed')}"
    if len(scored) == 1:
        return f"The {metric.words} of {top.label} is {figure}."
    end = "highest" if metric.higher_is_better else "lowest"
    among = " of the arms that never diverged" * (not top.diverged and any(arm.diverged for arm in scored))
    return (
        f"{top.label} has the {end} mean {metric.words}{among}, {figure}; without a paired baseline, nothing is tested."
    )
