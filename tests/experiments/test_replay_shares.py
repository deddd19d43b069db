import pytest
from analysis.synthetic import by_id
from analysis.test_losses import runs

from replaybench.analysis.plan import Arm, Plan, Section
from replaybench.analysis.summary import summarise
from replaybench.experiments.choosing import choose

SHARES = {"random": 0.25, "picky": 0.25, "five": 0.05, "one": 0.01, "none": 0}


def verdict(*old_losses):
    """An arm's mean loss moves by half of its old loss."""
    made = {label: runs(label, old or 0, seeds=5 * bool(old)) for label, old in zip(SHARES, old_losses, strict=True)}
    arms = [Arm(label=label, runs=[run["id"] for run in results]) for label, results in made.items()]
    plan = Plan(title="", sections=[Section(title="", baseline="random", arms=arms, metric="loss", within=0.01)])
    [section] = summarise(plan, by_id(run for results in made.values() for run in results))
    arm, reason = choose(section, SHARES, is_decided=True)
    return arm.label, reason


@pytest.mark.parametrize(
    ("old_losses", "choice", "words"),
    [
        ((1, 1.2, 1.1, 1.5, 2), "random", "Selection does not beat random"),
        ((1, 1, 1.01, 1.5, 2), "five", "smallest share whose mean loss is within 0.01 of the least"),
        ((1, 0.8, 1.01, 1.5, 2), "picky", "Selection beats random"),
        ((1, 1, 1, 0.9, 0.91), "none", "5 seeds"),
        ((1, None, 2, 2, 2), "random", "Selection was not measured"),
    ],
)
def test_the_smallest_share_close_to_the_best_is_chosen(old_losses, choice, words):
    label, reason = verdict(*old_losses)
    assert label == choice and words in reason
