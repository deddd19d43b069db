"""A user's own training. It is quick, so automatic seeds are tested through it too."""

import csv
import math
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments.commands import TINY_SETTINGS

import replaybench
from replaybench.analysis.plan import read_plan
from replaybench.analysis.report import write_report
from replaybench.analysis.results import read_results
from replaybench.analysis.summary import summarise

pytestmark = pytest.mark.usefixtures("here")
ARMS = {"mine": {"gain": 3}, "random": {}}


def train(seed, gain=0.0, noise=0.3):
    """The seed's luck is far larger than any gain, and is drawn from the global generator."""
    with Path("calls").open("a") as calls:
        calls.write(".")
    luck = np.random.default_rng([seed, int(100 * abs(gain)), int(100 * noise)]).normal(0, noise)
    return {"loss": 200 + 20 * torch.randn(()) - gain + luck, "steps": np.int64(7)}


def judge(arms=ARMS, function=train, **keywords):
    usual = {"baseline": "random", "metric": "loss", "higher_is_better": False, "jobs": 1, "out": "out"}
    return replaybench.judge(function, arms, **usual | keywords)


def calls():
    return len(Path("calls").read_text())


def verdicts():
    [section] = summarise(read_plan("out"), read_results("out"))
    return {arm.label: arm.comparison.verdict for arm in section.arms if arm.comparison}


def test_records_a_verdict_in_the_metrics_direction_and_a_report():
    records = judge({"<b>mine": {"gain": 3}, "random": {}}, seeds=6)
    assert [(entry["arm"], entry["seed"], entry.get("gain"), entry["steps"]) for entry in records[5:7]] == [
        ("random", 5, None, 7),
        ("<b>mine", 0, 3, 7),
    ]
    assert sorted(records, key=lambda entry: entry["id"]) == replaybench.load_results("out")
    lead = np.mean([entry["loss"] for entry in records[:6]]) - np.mean([entry["loss"] for entry in records[6:]])
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert f"&lt;b&gt;mine beats random by {lead:.2f} ± " in page and "cover seeds alone" in page
    [table] = Path("out/tables").glob("*-results.csv")
    assert float(list(csv.DictReader(table.open()))[1]["difference"]) == pytest.approx(-lead)
    assert write_report(Path("out"), every_run=True).read_text(encoding="utf-8").count("mine beats random") == 1


def test_finished_runs_are_skipped_until_the_code_or_an_argument_changes(no_report, caplog):
    judge(seeds=2)
    judge(seeds=2, metric="steps")
    assert calls() == 4 and "invites false" not in caplog.text
    judge(seeds=3)
    assert calls() == 6 and "invites false" in caplog.text
    judge(ARMS | {"mine": {"gain": 4}}, seeds=3)
    assert calls() == 9
    judge(function=lambda seed, **arm: train(seed, **arm), seeds=1)
    assert calls() == 11


def test_automatic_seeds_stop_for_each_arm_once_it_is_decided(no_report):
    arms = {"random": {"noise": 0}, "clear": {"gain": 9}, "slight": {"gain": -0.35}, "alike": {"noise": 0.01}}
    seeds = Counter(record["arm"] for record in judge(arms, seeds="auto", within=0.1))
    assert verdicts() == {"clear": "better", "slight": "worse", "alike": "equal within 0.1"}
    assert seeds["clear"] == seeds["alike"] == 5 < seeds["slight"] == seeds["random"] < 50
    assert calls() == seeds.total() and read_plan("out").sections[0].sequential
    assert Counter(record["arm"] for record in judge(arms, seeds="auto", within=0.1)) == seeds
    assert calls() == seeds.total()


def test_automatic_seeds_end_at_the_limit_or_with_the_budget(no_report, monkeypatch):
    monkeypatch.setattr("replaybench.experiments.procedure.MOST_AUTOMATIC_SEEDS", 10)
    arms = {"random": {}, "alike": {"noise": 0.31}}
    Path("calls").touch()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", calls)  # A run takes a second.
        assert len(judge(arms, seeds="auto", budget="13s")) == 13
    assert [len(arm.runs) for arm in read_plan("out").sections[0].arms] == [7, 6]
    assert len(judge(arms, seeds="auto")) == calls() == 20
    assert verdicts()["alike"].startswith("undecided")


def test_a_diverged_or_failed_arm_gets_no_more_seeds_and_no_win(no_report):
    def unstable(seed, fate=None):
        if seed == 1 and fate:
            return {"loss": math.nan if fate == "diverges" else 1 / 0}
        return train(seed, gain=9 * bool(fate))

    arms = {"random": {}, "diverges": {"fate": "diverges"}, "fails": {"fate": "fails"}}
    with pytest.raises(replaybench.ReplayBenchError, match=r"1 run failed: ZeroDivisionError.*test_judge\.py, line"):
        judge(arms, unstable, seeds="auto")
    assert calls() == 13
    assert [verdict.partition(":")[0] for verdict in verdicts().values()] == ["undecided"] * 2


def test_the_function_may_set_cudnns_flags(no_report):
    def seeded(seed):
        torch.backends.cudnn.deterministic = True
        return {"accuracy": float(torch.backends.cudnn.deterministic)}

    assert replaybench.judge(seeded, {"only": {}}, seeds=1, jobs=1)[0]["accuracy"] == 1


def test_the_function_may_start_a_run_of_its_own(no_report):
    def nested(seed):
        return replaybench.run(seed=seed, **TINY_SETTINGS)["metrics"]

    [record] = replaybench.judge(nested, {"only": {}}, seeds=1, jobs=1)
    assert record["accuracy"] == nested(0)["accuracy"] and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"function": 3}, "train should be a function"),
        ({"arms": ["random"]}, "arms should map labels"),
        ({"arms": {"random": 3}}, "should be a dict of arguments"),
        ({"arms": {"random": {"gian": 1}}}, "unexpected keyword argument 'gian'"),
        ({"arms": {"random": {"status": 1}}}, "cannot have an argument called status"),
        ({"baseline": "randm"}, "did you mean 'random'"),
        ({"higher_is_better": "no"}, "True or False"),
        ({"budget": "1m"}, "automatic seeds"),
        ({"metric": "los"}, "unknown metric 'los'; did you mean 'loss'"),
        ({"function": lambda seed, **arm: 0.5}, "should return a dict of numbers, not 0.5"),
        ({"function": lambda seed, **arm: {"loss": [1, 2]}}, "one number as 'loss', not a list"),
        ({"function": lambda seed, **arm: {"loss": 1, "seed": seed + 1}}, "cannot call a number 'seed'"),
    ],
)
def test_bad_input_is_refused_after_one_run_at_most(keywords, cause, no_report):
    with pytest.raises(replaybench.ReplayBenchError, match=cause):
        judge(**keywords, seeds=2)
    assert not Path("calls").exists() or calls() == 1
