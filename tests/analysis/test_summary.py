import numpy as np
import pytest
from analysis.synthetic import by_id, comparison, result, summary, with_items
from scipy import stats

from replaybench.analysis.caveats import basis, cautions
from replaybench.analysis.exports import arm_records
from replaybench.analysis.headline import headline
from replaybench.analysis.plan import Sweep
from replaybench.analysis.summary import summarise
from replaybench.analysis.tables import controls_table, paper_table, section_table, sweep_table
from replaybench.analysis.verdicts import seeds_needed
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
    assert verdicts(section) == {"up": "better", "down": "worse", "placebo": "equal within 1"}
    assert headline(section) == (
        "up beats random by 2.00 ± 0.25 points of accuracy; down is worse; placebo is equal within 1."
    )
    table = section_table(section)
    assert dict(zip(table.header, table.rows[1], strict=True)) == {
        "Strategy": "up",
        "Accuracy %": "74.5 ± 9.6",
        "Forgetting %": "12.7 ± 4.8",
        "Old-task forgetting %": "25.5 ± 9.6",
        "Seconds": "4.5",
        "GFLOPs": "30.0",
        "Seeds": "6",
        "Worst": "62.3",
        "Difference": "+2.00 ± 0.25",
        "Wins": "6/6",
        "Holm p": "<0.001",
        "Verdict on accuracy": "better",
    }


def test_runs_are_paired_by_seed_not_by_position():
    plan, results = comparison({"random": ["missing", *RANDOM[1:]], "up": [*shifted(0.02)[:5], "missing"]})
    plan.sections[0].arms[1].runs.reverse()
    difference = summarise(plan, results)[0].arms[1].comparison.difference
    assert difference.n == 4
    assert difference.sd == pytest.approx(NOISE[1:5].std(ddof=1))
    assert difference.sequential, "an unfinished comparison is an early look"


def test_holm_counts_strategies_without_results_but_not_controls():
    arms = {"random": RANDOM, "slight": shifted(0.0028)}
    p = stats.ttest_rel(arms["slight"], RANDOM).pvalue
    with_controls = summary(arms | {("slight", "placebo"): RANDOM}).arms[1].comparison
    assert (with_controls.holm_p, with_controls.outcome) == (pytest.approx(p), "better")
    with_rivals = (
        summary(arms | {"lost": ["missing"] * 6, "sure": shifted(0.05)}, section={"within": 0}).arms[1].comparison
    )
    assert (with_rivals.holm_p, with_rivals.outcome) == (pytest.approx(2 * p), "undecided")
    assert with_rivals.seeds_needed == seeds_needed(with_rivals.difference, 0, 0.05 / 2, 1) > 6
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
        'a and "b, lr=1" are equal within 1.'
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
    assert table.header[1:7] == ["Accuracy %", "Paper", "Forgetting %", "Old-task forgetting %", "Seconds", "Paper"]
    assert [row[1:7] for row in table.rows] == [
        ["50.0", "87.0", "25.0", "50.0", "2.0", "3.05"],
        ["60.0", "-", "20.0", "40.0", "2.0", "-"],
    ]


def test_an_arm_cannot_count_one_seed_twice():
    plan, results = comparison({"random": [0.5], "mir": [0.6]})
    plan.sections[0].arms[1].runs += plan.sections[0].arms[0].runs
    with pytest.raises(ReplayBenchError, match="same seed"):
        summarise(plan, results)


def test_equal_needs_the_whole_interval_inside_the_margin_and_no_lost_run():
    arms = {"random": RANDOM, "close": shifted(0), "noisy": shifted(0, 5 * NOISE), "lost": [None, *shifted(0)[1:]]}
    found = verdicts(summary(arms))
    assert (found["close"], found["lost"]) == ("equal within 1", "undecided: diverged")
    assert found["noisy"].startswith("undecided: ~")
    assert verdicts(summary(arms, section={"within": 2.5}))["noisy"] == "equal within 2.5"
    assert verdicts(summary(arms, section={"within": 0}))["close"] == "undecided: too close to call"


def test_no_seed_estimate_comes_from_fewer_than_five_seeds():
    arms = {"random": RANDOM, "rule": shifted(0.02, 10 * NOISE)}
    assert verdicts(summary({name: seeds[:4] for name, seeds in arms.items()})) == {"rule": "undecided: few seeds"}
    assert verdicts(summary({name: seeds[:5] for name, seeds in arms.items()}))["rule"].startswith("undecided: ~")


def test_less_forgetting_is_better():
    arms = {"random": RANDOM, "up": shifted(0.04), ("up", "placebo"): RANDOM, "down": shifted(-0.02)}
    section = summary(arms, section={"metric": "forgetting"})
    up = section.arms[1]
    assert verdicts(section) == {"up": "better", "down": "worse"}
    assert (up.comparison.difference.mean, up.comparison.wins, up.worst) == pytest.approx((-0.02, 6, 0.1785))
    assert headline(section).startswith("up beats random by 2.00 ± 0.12 points of forgetting")
    assert section.controls[0].finding == "the gain survives"


def test_a_bound_is_not_tested_and_costs_the_others_nothing():
    arms = {"random": RANDOM, "slight": shifted(0.0028), "offline": shifted(0, 20 * NOISE)}
    section = summary(arms, bound="offline")
    assert [row[-1] for row in section_table(section).rows] == ["baseline", "better", "bound"]


def test_a_sweep_is_one_table_and_one_family_of_tests():
    plan, results = comparison({"random": RANDOM, "slight": shifted(0.0028)}, section={"within": 0})
    other, more = comparison({"random": RANDOM, "slight": shifted(0)}, memory=100)
    plan.sections += other.sections
    assert summarise(plan, results | more)[0].arms[1].comparison.outcome == "better"
    for section, value in zip(plan.sections, ("500", "100"), strict=True):
        section.sweep = Sweep(title="Sizes", setting="memory", value=value)
    table = sweep_table(summarise(plan, results | more))
    assert table.header == ["Strategy", "memory=500", "", "memory=100", ""]
    assert table.rows[1] == ["slight", "72.8 ± 9.6", "?", "72.5 ± 9.6", "?"]


def outcomes(lucky, items, seeds=20):
    """Two arms' outcomes by seed. One is always right on `lucky` more items, and each errs on a few at random."""
    rng = np.random.default_rng(0)
    knows = {"random": np.arange(items) % 2 == 0, "rule": (np.arange(items) % 2 == 0) | (np.arange(items) < 2 * lucky)}
    return {name: [known ^ (rng.random(items) < 0.02) for _ in range(seeds)] for name, known in knows.items()}


def test_three_lucky_items_in_forty_ask_for_more_test_data_and_the_same_share_of_many_decides():
    small = summary(outcomes(3, 40))
    assert verdicts(small) == {"rule": "undecided: needs more test data"}
    assert "40 test items" in cautions([small])[0] and "both seeds and 40 test items" in basis([small])
    assert verdicts(summary(outcomes(30, 400))) == {"rule": "better"}


def test_older_results_fall_back_to_seeds_alone_and_say_so():
    plan, results = comparison(outcomes(3, 40))
    del results[plan.sections[0].arms[1].runs[4]]["items"]
    assert "For rule they cover seeds alone" in basis(summarise(plan, results))
    for run in results.values():
        run.pop("items", None)
    assert verdicts(*summarise(plan, results)) == {"rule": "better"}
    assert "cover seeds alone, as these results" in basis(summarise(plan, results))


def test_items_are_matched_by_row_when_seeds_deal_them_to_other_tasks():
    arms = outcomes(30, 400, seeds=6)
    plan, fixed = comparison(arms)
    dealt = by_id(
        with_items(result(name, seed), right, np.random.default_rng(seed).permutation(400))
        for name, seeds in arms.items()
        for seed, right in enumerate(seeds)
    )
    errors = [summarise(plan, results)[0].differences["rule"].items.error for results in (fixed, dealt)]
    assert errors == pytest.approx([0.96 * np.sqrt(0.075 * 0.925 / 400)] * 2, rel=0.06)


def test_a_collapsed_seed_is_marked_and_few_seeds_rule_little_out():
    section = summary({"random": [0.84, 0.85, 0.83, 0.84, 0.85, 0.86], "rule": [0.9, 0.712, 0.89, 0.9, 0.91, 0.9]})
    table = section_table(section)
    assert [row[table.header.index("Worst")] for row in table.rows] == ["83.0", "! 71.2"]
    assert table.rows[1][table.header.index("Wins")] == "5/6"
    assert "rule with seed 1 (71.2)" in cautions([section])[0]
    assert "With 6 seeds, an occasional collapse can go unseen, even one that happens in 39% of runs" in basis(
        [section]
    )


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"instruction_set": "AVX512"}, "cpu with AVX2; cpu with AVX512"),
        ({"device_name": "H100"}, "H100; cpu with AVX2"),
        ({"torch": "3"}, None),
    ],
)
def test_runs_from_different_hardware_are_not_paired_silently(changed, named):
    plan, results = comparison({"random": RANDOM, "rule": shifted(0.02)})
    for run in results.values():
        run["versions"] |= {"device_name": "cpu", "instruction_set": "AVX2"}
    results[plan.sections[0].arms[1].runs[2]]["versions"] |= changed
    found = cautions(summarise(plan, results))
    assert arm_records(*summarise(plan, results))[1]["mixed_hardware"] == bool(named)
    assert [named in sentence and "rule" in sentence for sentence in found] == [True] * bool(named)


def test_an_arm_that_diverged_is_never_in_bold_or_named_the_highest():
    section = summary({"random": [0.5, 0.6], "mir": [0.7, 0.8], "risky": [0.99, None]}, baseline=None)
    [accuracy] = [column for column in paper_table(section).columns if column.heading == "Accuracy %"]
    assert list(accuracy.bold) == [1]
    assert headline(section).startswith("mir has the highest mean accuracy of the arms that never diverged")
