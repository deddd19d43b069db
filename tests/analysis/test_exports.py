import csv
import io

import pytest
from analysis.synthetic import by_id, comparison, result, summary

from replaybench.analysis.arms import learning_curve, mean_matrix, replay_shares
from replaybench.analysis.exports import arm_records, as_csv, as_latex, as_markdown
from replaybench.analysis.summary import summarise
from replaybench.analysis.tables import paper_table, table_of


def named(name):
    return table_of(["Name", "Gain %"], [[name, "-1.0 ± 0.5"]], numeric=[1])


def test_names_stay_text_in_markdown():
    row = as_markdown(named("a|b\n<i>*c*</i> [d](e) $f$ &lt;")).splitlines()[4]
    assert row == r"| a\|b &lt;i&gt;\*c\*&lt;/i&gt; \[d\](e) \$f\$ &amp;lt; | -1.0 ± 0.5 |"


def test_names_stay_text_in_latex():
    lines = as_latex(named("[1] \\input{x}\n& 5% a_b^c --")).splitlines()
    assert lines[4] == r"Name & Gain \% \\"
    assert lines[6] == (r"{[}1{]} \textbackslash{}input\{x\} \& 5\% a\_b\textasciicircum{}c -{}- & $-$1.0 $\pm$ 0.5 \\")


def test_a_papers_table_has_the_best_in_bold_and_no_seed_estimate():
    random = [0.60, 0.85, 0.70, 0.80, 0.65]
    section = summary({"random": random, "mir": [0.65, 0.84, 0.75, 0.80, 0.68], "offline": [0.99] * 5}, bound="offline")
    assert section.arms[1].comparison.seeds_needed
    random, mir, offline = as_latex(paper_table(section)).splitlines()[6:9]
    bold = [rf"\textbf{{{mean} $\pm$ {margin}}}" for mean, margin in [(74.4, 9.9), (12.8, 4.9), (25.6, 9.9)]]
    assert mir.split(" & ") == ["mir", *bold, r"+2.40 $\pm$ 3.47", r"undecided \\"]
    assert "textbf" not in random + offline


@pytest.mark.parametrize("name", ["=SUM(A1)", "+1", "-1+1", "@name", " =1"])
def test_names_are_no_formulas_in_csv_and_numbers_stay_numbers(name):
    assert list(csv.reader(io.StringIO(as_csv([{name: name, "gain": -0.5}])))) == [
        [f"'{name}", "gain"],
        [f"'{name}", "-0.5"],
    ]


def test_csv_holds_unrounded_numbers_and_no_interval_for_one_seed():
    rows = csv.DictReader(io.StringIO(as_csv(arm_records(summary({"random": [0.5, 0.6], "mir": [0.61234, None]})))))
    random, mir = rows
    assert float(random["accuracy_high"]) == pytest.approx(0.55 + 12.7062 * 0.05)
    assert float(mir["difference"]) == pytest.approx(0.11234)
    assert (mir["accuracy_low"], mir["holm_p"], mir["diverged"]) == ("", "", "1")


def test_averages_weigh_finished_seeds_equally():
    plan, _ = comparison({"random": [0.4, 0.6, None]})
    first, second, diverged = result(seed=0, accuracy=0.4), result(seed=1, accuracy=0.6), result(seed=2, accuracy=None)
    first["replay"]["by_class"], second["replay"]["by_class"] = [1, 1, 0, 0], [0, 300, 100, 0]
    first["curve"].insert(1, {"samples": 150, "task": 1, "accuracies": [0.1, 0.3]})
    second["curve"][0]["samples"] = 40
    second["curve"].insert(1, {"samples": 120, "task": 1, "accuracies": [0.3, 0.5]})
    (arm,) = summarise(plan, by_id([first, second, diverged]))[0].arms
    assert replay_shares(arm, "by_class") == {"a": 0.25, "b": 0.625, "c": 0.125, "d": 0}
    assert mean_matrix(arm).tolist() == [[1, 0], [0.5, 0.5]]
    assert {position: point.mean for position, point in learning_curve(arm).items()} == pytest.approx(
        {1: 1, 1.5: 0.3, 2: 0.5}
    )
