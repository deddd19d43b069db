"""A section's verdict in words."""

from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import counted, percent, points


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
    comparisons = {arm.label: arm.comparison for arm in section.arms if arm.comparison}
    paired = {label: own.difference for label, own in comparisons.items() if own.difference}
    if not paired:
        return _without_baseline(section)
    if all(difference.n == 1 for difference in paired.values()):
        return f"One seed cannot decide whether anything beats {baseline.label}."
    ranked = sorted(paired, key=lambda label: -paired[label].mean)
    better = [label for label in ranked if comparisons[label].outcome == "better"]
    worse = [label for label in ranked if comparisons[label].outcome == "worse"]
    if not better:
        clauses = [f"Nothing is shown to beat {baseline.label}"]
    else:
        gain = f"{points(paired[better[0]]).removeprefix('+')} points of accuracy"
        clauses = [
            f"{better[0]} beats {baseline.label} by {gain}"
            if len(better) == 1
            else f"{_listed(better)} beat {baseline.label}, led by {better[0]} with {gain}"
        ]
    if worse:
        clauses.append(f"{_listed(worse)} {'is' if len(worse) == 1 else 'are'} worse")
    undecided = [label for label, own in comparisons.items() if own.outcome == "undecided"]
    if undecided:
        clauses.append(f"{_listed(undecided)} {'is' if len(undecided) == 1 else 'are'} undecided")
    return "; ".join(clauses) + "."


def _without_baseline(section: SectionSummary) -> str:
    scored = [arm for arm in section.arms if arm.finished]
    if not scored:
        return "No run finished."
    top = max(scored, key=lambda arm: arm.estimates["accuracy"].mean)
    figure = f"{percent(top.estimates['accuracy'])}% over {counted(len(top.finished), 'finished seed')}"
    if len(scored) == 1:
        return f"{top.label} reaches an accuracy of {figure}."
    return f"{top.label} has the highest mean accuracy, {figure}; without a paired baseline, nothing is tested."


def _listed(labels: list[str]) -> str:
    if len(labels) > 3:
        return f"{len(labels)} strategies"
    *others, last = (f'"{label}"' if "," in label else label for label in labels)
    return f"{', '.join(others)} and {last}" if others else last
