"""What a paper takes from a report: another baseline, both kinds of forgetting, spreads and learning curves."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from analysis.synthetic import comparison, summary, write_folder
from experiments.commands import command, succeed
from scipy import stats

from replaybench import ReplayBenchError, load_results
from replaybench.analysis import charts
from replaybench.analysis.exports import as_latex, curve_records
from replaybench.analysis.plan import Sweep
from replaybench.analysis.report import write_report
from replaybench.analysis.summary import summarise
from replaybench.analysis.tables import paper_table, sweep_table

FIRST_RELEASE = Path(__file__).parents[1] / "experiments" / "format1"
ARMS = {
    "random": [0.60, 0.62, 0.64, 0.66, 0.68],
    "mine": [0.70, 0.73, 0.73, 0.77, 0.77],
    "rival": [0.69, 0.71, 0.73, 0.75, 0.76],
}


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def sweep(*columns):
    plans, results = zip(*(comparison(arms, memory=size) for size, arms in enumerate(columns)), strict=True)
    plan = plans[0].model_copy(update={"sections": [each.sections[0] for each in plans]})
    for size, section in enumerate(plan.sections):
        section.sweep = Sweep(title="Sizes", setting="memory", value=str(size))
    return plan, {run: result for each in results for run, result in each.items()}


@pytest.fixture(scope="module")
def against_mine(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("paper"), *comparison(ARMS | {("mine", "placebo"): ARMS["random"]}))
    ran = succeed("report", folder, "--baseline", "mine", "--label", "mine=Ours", "--sd", "--metric", "forgetting")
    assert "the controls are left out" in ran.err
    assert re.search(r"^Ours .* baseline$", ran.out, re.MULTILINE)
    return folder


def test_every_other_arm_is_tested_against_the_baseline_and_corrected_anew(against_mine):
    random, ours, rival = rows(against_mine / "tables" / "01-toy-results.csv")
    p_random, p_rival = (stats.ttest_rel(ARMS[name], ARMS["mine"]).pvalue for name in ("random", "rival"))
    assert [float(row["holm_p"]) for row in (random, rival)] == pytest.approx([2 * p_random, p_rival], rel=1e-5)
    # With two tasks, these runs' forgetting is half of what their accuracy lacks.
    assert [float(row["difference"]) for row in (random, rival)] == pytest.approx([0.05, 0.006])
    assert [row["verdict"] for row in (random, ours, rival)] == ["worse", "baseline", "worse"]
    assert rival["baseline"] == "Ours" and not list(against_mine.glob("tables/*controls*"))
    assert json.loads((against_mine / "plan.json").read_text())["sections"][0]["baseline"] == "random"


@pytest.mark.parametrize(("name", "hint"), [("rivl", "did you mean 'rival'?"), ("", "choose from random, mine, rival")])
def test_an_unknown_baseline_is_refused(against_mine, name, hint):
    ran = command("report", against_mine, "--baseline", name)
    assert (ran.code, ran.err) == (1, f"error: unknown arm {name!r}; {hint}\n")


@pytest.mark.parametrize("argument", ["folder", "baseline", "metric", "within", "labels", "every_run", "export", "sd"])
def test_an_argument_of_a_wrong_type_is_refused(against_mine, argument):
    with pytest.raises(ReplayBenchError, match=f"{argument} should be"):
        write_report(**{"folder": against_mine, argument: ["mine"]})


def test_one_table_never_has_two_baselines_and_a_table_without_the_arm_keeps_its_own(caplog):
    without_mine = {"random": ARMS["random"], "rival": ARMS["rival"]}
    plan, results = sweep(without_mine, ARMS)
    plan.sections += comparison(without_mine)[0].sections
    changed = plan.against("mine")
    assert [section.baseline for section in changed.sections] == [None, "mine", "random"]
    assert "Toy has no arm mine" in caplog.text
    assert "compared with mine" in " ".join(sweep_table(summarise(changed, results)[:2]).notes)


def test_latex_has_standard_deviations_on_request_and_says_so(against_mine):
    # The accuracies of random have a standard deviation of 3.16, and so an interval of 2.776 * 3.16 / sqrt(5).
    with_sd = (against_mine / "tables" / "01-toy-results.tex").read_text(encoding="utf-8")
    assert r"random & 64.0 $\pm$ 3.2 & " in with_sd and r"mean $\pm$ the standard deviation" in with_sd
    usual = as_latex(paper_table(summary(ARMS)))
    assert r"random & 64.0 $\pm$ 3.9 & " in usual and "standard deviation" not in usual
    assert r"$\pm$ 0.0" not in as_latex(paper_table(summary({"random": [0.5]}), with_sd=True))
    assert float(rows(against_mine / "tables" / "01-toy-results.csv")[0]["accuracy_sd"]) == pytest.approx(0.001**0.5)


def test_latex_leaves_an_undecided_figure_without_a_mark():
    sections = summarise(*sweep(ARMS | {"rival": [0.7, 0.5, 0.7, 0.6, 0.7]}, ARMS))
    latex = as_latex(sweep_table(sections, for_paper=True, with_sd=True))
    assert r"rival & 64.0 $\pm$ 8.9 &  & 72.8 $\pm$ 2.9 & $\uparrow$ \\" in latex
    assert "?" not in latex and "no mark means undecided" in latex


def test_every_export_says_which_forgetting_it_holds(against_mine):
    exports = [path for path in against_mine.glob("*/*") if path.parent.name != "runs"]
    texts = {path.name: path.read_text(encoding="utf-8") for path in [*exports, against_mine / "report.html"]}
    holding = {name: text for name, text in texts.items() if "forgetting" in text.lower()}
    assert {Path(name).suffix for name in holding} == {".csv", ".md", ".tex", ".svg", ".html"}
    for name, text in holding.items():
        assert "over all T tasks" in text, name
        assert name.endswith(".svg") or "over the T - 1 earlier tasks" in text, name


def test_results_of_the_first_release_gain_old_task_forgetting_and_stay_as_they_are(tmp_path):
    folder = shutil.copytree(FIRST_RELEASE, tmp_path / "out")
    for record in load_results(folder):
        stored = json.loads((folder / "runs" / f"{record['id']}.json").read_text())
        (learnt, _), (final, _) = stored["accuracy_matrix"]
        assert "old_task_forgetting" not in stored["metrics"]
        assert record["old_task_forgetting"] == pytest.approx(learnt - final) and learnt > final


def test_a_learning_curve_has_the_interval_over_seeds_at_each_point():
    section = summary({"random": ARMS["random"], "lone": [0.5]})
    half = stats.t.ppf(0.975, 4) * (0.001 / 5) ** 0.5
    _, end, _, lone = curve_records(section)
    assert (end["tasks_learnt"], end["accuracy_low"], end["accuracy_high"]) == pytest.approx(
        (2, 0.64 - half, 0.64 + half)
    )
    assert lone["accuracy_low"] is None


def test_the_band_is_drawn_around_the_curve_and_stays_within_what_is_possible():
    plan, results = comparison({"random": [0.60, 0.62, 0.64]})
    for run, first in zip(results.values(), (0.9, 0.95, 1.0), strict=True):
        run["curve"][0]["accuracies"] = [first]
    [section] = summarise(plan, results)
    [band] = charts.stream_figure(section, charts.palette_of([section])).axes[0].collections
    corners = np.unique(band.get_paths()[0].vertices, axis=0)
    assert corners == pytest.approx(np.array([[1, 82.58], [1, 100], [2, 57.03], [2, 66.97]]), abs=0.01)
