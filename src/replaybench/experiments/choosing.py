"""The rules by which `recommend` chooses an arm from a race, and the reasons that it gives."""

from replaybench.analysis.arms import difference, shared_seeds
from replaybench.analysis.statistics import ALPHA
from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import change, size
from replaybench.errors import ReplayBenchError

WITHOUT_REPLAY = ("slda", "ncm")


def choose(section: SectionSummary, is_decided: bool) -> tuple[ArmSummary, str]:
    """The arm to use, and why."""
    baseline, metric = section.baseline, section.metric
    assert baseline
    if baseline.search and baseline.search.is_complete and not baseline.search.chosen:
        raise ReplayBenchError("random replay diverged at every learning rate tried; give a lower one as lr")
    if is_decided and (found := _without_replay(section)):
        return found
    if better := [arm for arm in section.arms if arm.comparison and arm.comparison.outcome == "better"]:
        choice = max(better, key=lambda arm: metric.sign * section.differences[arm.label].mean)
        return choice, _on_gain(choice, section, has_rivals=len(better) > 1)
    return baseline, f"Nothing is shown to beat it in {metric.words} on validation data." if is_decided else ""


def _without_replay(section: SectionSummary) -> tuple[ArmSummary, str] | None:
    """The best method that replays nothing, if every arm that replays is shown not to beat it by the margin."""
    metric, arms = section.metric, [arm for arm in section.arms if arm.finished and not arm.bound]
    free = [arm for arm in arms if arm.label in WITHOUT_REPLAY and not arm.diverged]
    replaying = [arm for arm in section.arms if arm.label not in WITHOUT_REPLAY and not arm.bound]
    if not free or not all(arm.finished for arm in replaying):
        return None
    best = max(free, key=lambda arm: metric.sign * arm.estimates[metric.name].mean)
    assert best.comparison
    within, leads = best.comparison.within, []
    for rival in replaying:
        found = difference(best, rival, metric.name, shared_seeds(best, rival), sequential=True)
        # Every rival must be ruled out, so only the choice among the arms without replay needs a correction.
        if not found or metric.sign * found.mean - found.margin_at(ALPHA / len(free)) <= -within / metric.scale:
            return None
        leads.append((found.times(metric.sign), rival))
    lead, closest = min(leads, key=lambda pair: pair[0].mean)
    stored = [size(arm.estimates["stored_bytes"].mean) for arm in (best, closest) if "stored_bytes" in arm.estimates]
    return best, (
        f"You do not need replay: on validation data, no contender with replay beats it by {within:g} or more. "
        f"Against the best of them, {closest.label}, it gains {change(lead, metric)} {metric.unit} ({lead.n} seeds)"
        + (f", and stores {stored[0]} against {stored[1]}." if len(stored) == 2 else ".")
    )


def _on_gain(arm: ArmSummary, section: SectionSummary, has_rivals: bool) -> str:
    assert section.baseline
    metric = section.metric
    gain = section.differences[arm.label].times(metric.sign)
    time, flops = (arm.estimates[cost].mean / section.baseline.estimates[cost].mean for cost in ("train_s", "flops"))
    return (
        f"It beat random by {change(gain, metric).removeprefix('+')} {metric.unit} on validation data "
        f"({gain.n} seeds), for {time:.1f} times its time and {flops:.1f} times its FLOPs."
        + (" It leads the others that beat random, but was not tested against them." if has_rivals else "")
    )
