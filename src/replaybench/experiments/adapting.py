"""Changing a design in the light of its results: tuned settings, and more seeds for undecided arms."""

from collections.abc import Mapping

from replaybench.analysis.plan import Plan
from replaybench.analysis.results import Result
from replaybench.analysis.summary import search_of, summarise
from replaybench.experiments.design import ArmDesign, Design, SectionDesign
from replaybench.experiments.designer import with_control


def adopt_tuned_settings(section: SectionDesign, arm: ArmDesign, results: Mapping[str, Result]) -> None:
    """An arm whose trials chose nothing, because they all diverged or did not finish, gets no seeds."""
    if not (tuning := section.tuning(arm)):
        return
    chosen = search_of(tuning, results).chosen
    best = next((trial for trial in arm.trials if chosen and trial.settings == chosen.settings), None)
    for follower in [arm, *(control for control in section.arms if control.explains == arm.label)]:
        if best:
            follower.run = with_control(best.final, follower.run.spec.control)
        else:
            section.counts[follower.label] = 0


def add_seeds(design: Design, results: Mapping[str, Result]) -> bool:
    """Whether any arm got more. The steps do not depend on the number of workers, so neither do the verdicts.

    An undecided arm gets a quarter more, and at least two. Its controls and the baseline keep up with it.
    """
    if not any(section.automatic for section in design.sections):
        return False
    added, plan = False, Plan(title=design.title, sections=[section.planned() for section in design.sections])
    for section, summary in zip(design.sections, summarise(plan, results), strict=True):
        if not section.automatic or not summary.baseline or summary.baseline.missing:
            continue
        arms = {arm.label: arm for arm in section.arms}
        for found in summary.arms:
            count = section.count(arms[found.label])
            if not (found.comparison and found.comparison.is_open) or found.missing or count == len(section.seeds):
                continue
            added, count = True, min(count + max(2, count // 4), len(section.seeds))
            for arm in section.arms:
                is_needed = arm.label in (found.label, section.baseline) or arm.explains == found.label
                if is_needed or (arm is section.reference and section.count(arm)):
                    section.counts[arm.label] = max(count, section.count(arm))
    return added
