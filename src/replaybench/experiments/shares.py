"""The rule by which `recommend` chooses a language model's replay share, and the reason that it gives."""

from collections.abc import Mapping
from dataclasses import dataclass

from replaybench.analysis.summary import ArmSummary, SectionSummary
from replaybench.analysis.text import counted
from replaybench.errors import ReplayBenchError

_NEW_LOSS_MARGIN = 0.01  # That is 1% of perplexity.


@dataclass(frozen=True)
class Forgetting:
    metric: str
    tolerated: float
    words: str  # With a place for the figure.

    def of(self, arm: ArmSummary) -> float:
        return arm.estimates[self.metric].mean

    def said_of(self, arm: ArmSummary) -> str:
        return self.words.format(self.of(arm))


CHANGED_ANSWERS = Forgetting("percent_changed", 5, "{:.1f}% of the held-out answers changed in kind")
# A model without a chat template only continues texts, and they seldom change in kind even when it has moved far.
DIVERGENCE = Forgetting("drift_kl", 0.05, "the model moved by a KL divergence of {:.3f}")
RISE_IN_LOSS = Forgetting("old_loss_rise", 0.01, "the old loss changed by {:+z.3f}")


def choose_share(section: SectionSummary, shares: Mapping[str, float], forgetting: Forgetting) -> tuple[str, str]:
    """Forgetting comes first, so no gain in the new loss can buy more of it than is tolerated."""
    baseline = section.baseline
    assert baseline
    finished = [arm for arm in section.arms if arm.finished and not arm.diverged]
    # A strategy replays as much as the baseline, and counts only if it is shown to beat that.
    strategies = [arm for arm in finished if arm is not baseline and shares[arm.label] == shares[baseline.label]]
    unproven = [arm.label for arm in strategies if arm.comparison and arm.comparison.outcome != "better"]
    if not (arms := [arm for arm in finished if arm.label not in unproven]):
        raise ReplayBenchError("training diverged at every share; give a lower lr")
    limit = f"the limit of {forgetting.tolerated:g} (--within)"
    if keeping := [arm for arm in arms if forgetting.of(arm) <= forgetting.tolerated]:
        close = [arm for arm in keeping if _new_loss(arm) <= min(map(_new_loss, keeping)) + _NEW_LOSS_MARGIN]
        choice = min(close, key=lambda arm: (shares[arm.label], forgetting.of(arm)))
        rule = (
            f"Of the arms whose forgetting stays under {limit}, it is the smallest share with a new loss within "
            f"{_NEW_LOSS_MARGIN} of their lowest."
        )
    else:
        choice = min(arms, key=lambda arm: (forgetting.of(arm), -shares[arm.label]))
        rule = f"It forgets least, but every arm forgets more than {limit}; try a lower lr or fewer epochs."
    before = choice.estimates["new_loss_before"].mean
    sentences = [
        rule,
        f"With it, {forgetting.said_of(choice)}, and the new loss went from {before:.3f} to {_new_loss(choice):.3f}.",
        *(
            f"Without replay, {forgetting.said_of(arm)}, and the new loss went to {_new_loss(arm):.3f}."
            for arm in arms
            if not shares[arm.label] and arm is not choice
        ),
        f"These are means of {counted(len(choice.finished), 'seed')}.",
        *(f"{label} is not shown to beat random." for label in unproven),
    ]
    if _new_loss(choice) > before - _NEW_LOSS_MARGIN:
        sentences.append("The model hardly learned the new data, so race again with another lr or more epochs.")
    return choice.label, " ".join(sentences)


def _new_loss(arm: ArmSummary) -> float:
    return arm.estimates["new_loss"].mean
