import json
import re
from pathlib import Path

import numpy as np
import pytest
from analysis.synthetic import by_id, comparison, result, with_losses, write_folder

from replaybench.analysis.charts import palette_of, tradeoff_figure
from replaybench.analysis.headline import headline
from replaybench.analysis.inferred_plan import plan_from_results
from replaybench.analysis.items import ItemOutcomes, encode
from replaybench.analysis.measures import figures_of, metric_for
from replaybench.analysis.plan import Trial, Tuning
from replaybench.analysis.report import write_report
from replaybench.analysis.results import DamagedResult, flat_record, read_result, read_results
from replaybench.analysis.summary import search_of, summarise
from replaybench.analysis.tables import paper_table, section_table
from replaybench.errors import ReplayBenchError

ITEMS = np.random.default_rng(0).uniform(3, 5, (2, 40))


def runs(select, old, new=0, seeds=5, **settings):
    """The last task adds `old` to the first task's losses and `new` to its own, which it also lowers by 1."""
    noise = np.random.default_rng(len(select)).normal(0, 0.002, (seeds, 2, 1))
    change = np.stack([old + 0 * ITEMS[0], new - 1 + 0 * ITEMS[1]])
    return [with_losses(result(select, seed, **settings), ITEMS, ITEMS + change + noise[seed]) for seed in range(seeds)]


def section(results, metric=None):
    return summarise(plan_from_results(by_id(results)).judged_on(metric, None), by_id(results))[0]


def test_the_metrics_of_a_matrix_of_losses():
    matrix = [[2, 5, 6], [3, 1, 7], [4, 2, 3]]
    found = figures_of(matrix, [[2], [3, 1], [4, 2, 3]], on_losses=True)
    assert found == pytest.approx(
        {"loss": 3, "old_loss": 3, "new_loss": 3, "loss_forgetting": 1, "anytime_loss": 7 / 3}
    )
    assert figures_of([[2]], None, on_losses=True) == {"loss": 2, "loss_forgetting": 0}


def test_the_items_losses_add_up_to_every_metric():
    rng, sizes = np.random.default_rng(0), [13, 40, 7]
    *matrix, steady, between = ([rng.exponential(2, size).astype(np.float32) for size in sizes] for _ in range(5))
    curve = [matrix[0][:1], between[:2], matrix[1][:2], matrix[2]]
    means = ([[task.mean() for task in row] for row in rows] for rows in (matrix, curve))
    figures = figures_of(*means, on_losses=True) | {"steady_loss": np.mean([task.mean() for task in steady])}
    stored = encode(np.split(np.arange(60), [13, 53]), matrix, curve, steady)
    items = ItemOutcomes({"items": stored, "tasks": [{"test": size} for size in sizes], "loss_matrix": []})
    assert {name: items.task_means(items.scores(name)).mean() for name in figures} == pytest.approx(figures, rel=1e-5)


def test_lower_is_better_in_verdicts_tables_and_tuning():
    results = runs("random", 1) + runs("low", 0.5, 0.1) + runs("high", 2) + runs("alike", 1)
    found = section(results)
    verdicts = {arm.label: arm.comparison.verdict for arm in found.arms[1:]}
    assert verdicts == {"low": "better", "high": "worse", "alike": "equal within 0.01"}
    assert re.match(r"low beats random by 0\.(20\d|199) ± 0\.00\d+ in loss; high is worse", headline(found))
    assert paper_table(found).columns[1].bold == [3]
    assert section(results, "new_loss").arms[3].comparison.outcome == "worse"
    assert section(results, "forgetting").differences["low"].mean == pytest.approx(-0.25, abs=0.005)
    trials = [Trial(settings={"lr": at}, runs=[results[at]["id"]]) for at in (0, 5, 10)]
    assert search_of(Tuning(metric="loss", trials=trials), by_id(results)).chosen.settings == {"lr": 5}


def test_a_gain_on_a_few_items_is_not_established_by_seeds_that_agree():
    on_two_items = 1 - 4.0 * (np.arange(40) < 2)
    found = section(runs("random", 1) + runs("lucky", on_two_items), "old_loss")
    gain = found.differences["lucky"]
    assert gain.items.error == pytest.approx(on_two_items.std(ddof=1) / np.sqrt(40), rel=1e-4)
    assert (gain.items.df, found.arms[1].comparison.verdict) == (pytest.approx(39), "undecided: needs more test data")


def test_stored_results_of_format_2_still_give_the_same_interval():
    """Never rewrite format2/."""
    found = section(read_results(Path(__file__).with_name("format2")).values())
    [difference] = found.differences.values()
    assert (difference.mean, difference.items.error) == pytest.approx((-0.00467129, 0.00904876))
    assert found.baseline.estimates["anytime_loss"].items.error == pytest.approx(0.03065428)
    assert found.loss_words.startswith("squared error")


def test_a_metric_must_suit_the_target():
    for name, on_losses in ("accuracy", True), ("steady", True), ("omega", True), ("old-loss", False):
        with pytest.raises(ReplayBenchError, match="does not suit"):
            metric_for(name, on_losses)


def test_the_record_keeps_both_the_setting_and_the_metric_called_loss():
    [run] = runs("random", 1, seeds=1, loss="ce")
    assert flat_record(run).items() >= {"loss_function": "ce", "loss": run["metrics"]["loss"]}.items()


@pytest.mark.parametrize("change", [{"loss": 1.0}, {"steady_loss": -1.0}, {"accuracy": 0.5}])
def test_impossible_losses_are_damage(tmp_path, change):
    [run] = runs("random", 1, seeds=1)
    (tmp_path / "run.json").write_text(json.dumps(run | {"metrics": run["metrics"] | change}))
    with pytest.raises(DamagedResult, match=f"metrics.{next(iter(change))}"):
        read_result(tmp_path / "run.json")


def test_the_trade_off_joins_the_shares_in_order():
    results = [run for share in (0.25, 0, 0.05) for run in runs("random", 1 - 2 * share, share, replay_share=share)]
    shown = section(results)
    *_, line, before = tradeoff_figure(shown, palette_of([shown])).axes[0].lines
    old, new = ITEMS.mean(1)
    assert line.get_xdata() == pytest.approx(new - 1 + np.array([0, 0.05, 0.25]), abs=0.005)
    assert line.get_ydata() == pytest.approx(old + np.array([1, 0.9, 0.5]), abs=0.005)
    assert before.get_ydata()[0] == pytest.approx(old)


def test_no_file_of_a_report_calls_a_loss_an_accuracy_and_the_readers_notes_stay_text(tmp_path):
    results = runs("random", 1) + runs("low", 0.5) + runs("low", 0.9, control="placebo")
    for run in results:
        run["data"] |= {"columns": {"feature": ["<b>id", "age"]}, "notes": ["<b>id looks like an identifier"]}
    page = write_report(write_folder(tmp_path, None, by_id(results))).read_text(encoding="utf-8")
    assert "&lt;b&gt;id looks like an identifier" in page and "<td>&lt;b&gt;id, age</td>" in page
    assert "held-out loss per token, so lower is better" in page
    for path in [tmp_path / "report.html", *tmp_path.glob("tables/*"), *tmp_path.glob("figures/*")]:
        assert not re.search(r"accuracy|points of|(loss|forgetting)\W{0,2}%", path.read_text(encoding="utf-8"), re.I), (
            path
        )


def test_stored_bytes_stand_beside_accuracy_where_results_have_them():
    plan, results = comparison({"random": [0.5], "slda": [0.6], "older": [0.7]})
    assert "Stored" not in section_table(summarise(plan, results)[0]).header
    for run, count in zip(results.values(), (999_600, 392_000), strict=False):
        run["cost"]["stored_bytes"] = count
    columns = {
        column.heading: column.cells for column in section_table(summarise(plan, results)[0], compact=True).columns
    }
    assert columns["Stored"] == ["1 MB", "392 kB", "-"]
