import pytest

from replaybench import ReplayBenchError
from replaybench.analysis.plan import Arm, Plan, Section
from replaybench.analysis.summary import summarise
from replaybench.experiments.shares import CHANGED_ANSWERS, choose_share

SHARES = {"quarter": 0.25, "none": 0, "little": 0.05, "half": 0.5, "picky": 0.25}


def verdict(changed, new_losses=(1, 1, 1, 1, 1)):
    """Each arm's percentage of changed answers is None if it diverges."""
    results, arms = {}, []
    for at, (label, percent, loss) in enumerate(zip(SHARES, changed, new_losses, strict=True)):
        arms.append(Arm(label=label, runs=[f"{label}{seed}" for seed in range(5)]))
        for seed, run in enumerate(arms[-1].runs):
            noise = at * (seed - 2) / 10
            metrics = {"percent_changed": (percent or 0) + noise, "new_loss": loss, "new_loss_before": 3}
            ending = {"status": "diverged", "metrics": {}} if percent is None else {"status": "finished"}
            results[run] = {"id": run, "spec": {"seed": seed}, "metrics": metrics, "cost": {}} | ending
    judging = {"metric": "percent_changed", "higher_is_better": False, "within": 5}
    [section] = summarise(
        Plan(title="", sections=[Section(title="", baseline="quarter", arms=arms, **judging)]), results
    )
    return choose_share(section, SHARES, CHANGED_ANSWERS)


@pytest.mark.parametrize(
    ("changed", "new_losses", "choice", "words"),
    [
        ((3, 90, 40, 1, 3), (1.5, 1, 1.1, 2, 1.5), "quarter", "Without replay, 90.0% of the held-out answers changed"),
        ((1, 4, 2, 1, 1), (1, 1, 1, 1, 1), "none", "the new loss went from 3.000 to 1.000"),
        ((1, 4, 2, 1, 1), (1, 1.2, 1.005, 1, 1), "little", "smallest share"),
        ((30, 90, 40, 20, 30), (1, 1, 1, 1, 1), "half", "every arm forgets more than the limit of 5"),
        ((9, 90, 40, 4, 2), (1, 1, 1, 1, 1), "picky", "means of 5 seeds"),
        ((5.1, 90, 40, 4, 4.9), (1, 1, 1, 1, 1), "half", "picky is not shown to beat random"),
        ((1, None, None, 1, None), (3, 3, 3, 3, 3), "quarter", "hardly learned"),
    ],
)
def test_the_least_replay_that_keeps_the_old_answers_is_chosen(changed, new_losses, choice, words):
    label, reason = verdict(changed, new_losses)
    assert label == choice and words in reason


def test_nothing_is_advised_if_all_diverged():
    with pytest.raises(ReplayBenchError, match="give a lower lr"):
        verdict([None] * 5)
