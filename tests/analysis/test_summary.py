import numpy as np
import pytest
from analysis.synthetic import comparison, summary
from scipy import stats

from replaybench.analysis.headline import headline
from replaybench.analysis.statistics import seeds_needed
from replaybench.analysis.summary import summarise
from replaybench.analysis.tables import controls_table, section_table
from replaybench.errors import ReplayBenchError

# Seeds differ far more than strategies do, so only a paired test can tell the strategies apart.
RANDOM = [0.60, 0.85, 0.70, 0.80, 0.65, 0.75]
NOISE = np.array([0.003, -0.002, 0.001, -0.003, 0.002, -0.001])


def shifted(gain, noise=NOISE):
    return (np.array(RANDOM) + gain + noise).tolist()


def verdicts(section):
    return {arm.label: arm.comparison.verdict for arm in section.arms if arm.comparison}


def test_verdicts_and_their_words():
    section = summary({"random": RANDOM, "up": shifted(0.02), "down": shifted(-0.02), "placebo": RANDOM})
    assert verdicts(section) == {"up": "better", "down": "worse", "placebo": "undecided: identical"}
    assert headline(section) == (
        "up beats random by 2.00 ± 0.25 points of accuracy; down is worse; placebo is undecided."
    )
    table = section_table(section)
    assert dict(zip(table.header, table.rows[1], strict=True)) == {
        "Strategy": "up",
        "Accuracy %": "74.5 ± 9.6",
        "Forgetting %": "25.5 ± 9.6",
        "Time s": "4.5 ± 2.0",
        "GFLOPs": "30.0",
        "Seeds": "6",
        "Difference": "+2.00 ± 0.25",
        "Holm p": "<0.001",
        "Verdict": "better",
    }


def test_runs_are_paired_by_seed_not_by_position():
    plan, results = comparison({"random": ["missing", *RANDOM[1:]], "up": [*shifted(0.02)[:5], "missing"]})
    plan.sections[0].arms[1].runs.reverse()
    difference = summarise(plan, results)[0].arms[1].comparison.difference
    assert difference.n == 4
    assert difference.p == pytest.approx(stats.ttest_rel(shifted(0.02)[1:5], RANDOM[1:5]).pvalue)


def test_holm_counts_strategies_without_results_but_not_controls():
    arms = {"random": RANDOM, "slight": shifted(0.0028)}
    p = stats.ttest_rel(arms["slight"], RANDOM).pvalue
    with_controls = summary(arms | {("slight", "placebo"): RANDOM}).arms[1].comparison
    assert (with_controls.holm_p, with_controls.outcome) == (pytest.approx(p), "better")
    with_rivals = summary(arms | {"lost": ["missing"] * 6, "sure": shifted(0.05)}).arms[1].comparison
    assert (with_rivals.holm_p, with_rivals.outcome) == (pytest.approx(2 * p), "undecided")
    assert with_rivals.seeds_needed == seeds_needed(with_rivals.difference, 0.05 / 2) > 6
    assert with_rivals.verdict == f"undecided: ~{with_rivals.seeds_needed} seeds"


@pytest.mark.parametrize(
    ("baseline_first", "first", "gain", "verdict"),
    [
        (0.6, None, 0.02, "undecided: diverged"),
        (0.6, "missing", 0.02, "undecided: incomplete"),
        (0.6, None, -0.02, "worse"),
        (None, 0.58, -0.02, "undecided: baseline diverged"),
        (None, 0.62, 0.02, "better"),
        (None, None, 0.02, "better"),
        ("missing", "missing", 0.02, "better"),
        ("missing", None, 0.02, "undecided: diverged"),
    ],
)
def test_lost_runs_flatter_nobody(baseline_first, first, gain, verdict):
    section = summary({"random": [baseline_first, *RANDOM[1:]], "rule": [first, *shifted(gain)[1:]]})
    assert verdicts(section) == {"rule": verdict}


def test_lost_runs_are_shown_and_in_no_mean():
    section = summary({"random": RANDOM[:4], "rule": [0.5, None, 0.7, "missing"], "broken": [None] * 4})
    assert section.arms[1].estimates["accuracy"].mean == pytest.approx(0.6)
    assert section.arms[1].estimates["train_s"].mean == pytest.approx(3)
    assert "2 (1 diverged, 1 missing)" in section_table(section).rows[1]
    compact = [row[-1] for row in section_table(section, compact=True).rows]
    assert compact == ["baseline", "undecided: 1 diverged, 1 missing", "undecided: 4 diverged"]
    assert headline(section).endswith("5 runs diverged. 1 run is missing.")


def test_a_label_with_a_comma_does_not_read_as_two_strategies():
    assert headline(summary({"random": RANDOM, "a": RANDOM, "b, lr=1": RANDOM})).endswith(
        'a and "b, lr=1" are undecided.'
    )


def test_headlines_when_nothing_can_be_tested():
    assert headline(summary({"random": [0.5], "mir": [0.9]})) == "One seed cannot decide whether anything beats random."
    assert headline(summary({"random": [None]})) == "No run finished. 1 run diverged."
    assert headline(summary({"a": [0.5], "b": [0.9]}, baseline=None)).startswith("b has the highest mean accuracy, 90")
    assert headline(summary({"random": [0.5]}, evaluate_on="validation")).endswith("Measured on validation data.")


@pytest.mark.parametrize(
    ("control", "share", "finding"),
    [
        (RANDOM, 1, "the gain survives"),
        (shifted(0.03, -NOISE), 0.25, "part of the gain survives"),
        (shifted(0.04, -NOISE), 0, "the control gains too"),
        (shifted(0.06, -NOISE), -0.5, "the control does better"),
        (shifted(0.02, 20 * NOISE), 0.5, "undecided"),
        ([None, *RANDOM[1:]], None, "undecided: control diverged"),
        (["missing"] * 6, None, "no paired runs"),
    ],
)
def test_how_much_of_a_gain_survives_a_control(control, share, finding):
    section = summary({"random": RANDOM, "mir": shifted(0.04), ("mir", "placebo"): control})
    assert [arm.label for arm in section.arms] == ["random", "mir"]
    assert (section.controls[0].share, section.controls[0].finding) == (pytest.approx(share), finding)


def test_no_share_is_given_of_a_gain_that_may_be_noise():
    section = summary({"random": RANDOM, "mir": shifted(0.001), ("mir", "placebo"): shifted(-0.01, 0)})
    assert controls_table(section, compact=True).rows == [
        ["mir", "placebo", "+0.10 ± 0.25", "+1.10 ± 0.25", "-", "no established gain"]
    ]


def test_the_papers_figures_stand_beside_ours():
    plan, results = comparison({"random": [0.5], "mir": [0.6]})
    plan.sections[0].arms[0].paper = {"train_s": 3.05, "accuracy": 0.87}
    table = section_table(summarise(plan, results)[0])
    assert table.header[1:6] == ["Accuracy %", "Paper", "Forgetting %", "Time s", "Paper"]
    assert [row[1:6] for row in table.rows] == [
        ["50.0", "87.0", "50.0", "2.0", "3.05"],
        ["60.0", "-", "40.0", "2.0", "-"],
    ]


def test_an_arm_cannot_count_one_seed_twice():
    plan, results = comparison({"random": [0.5], "mir": [0.6]})
    plan.sections[0].arms[1].runs += plan.sections[0].arms[0].runs
    with pytest.raises(ReplayBenchError, match="same seed"):
        summarise(plan, results)
