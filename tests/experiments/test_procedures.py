"""Tuning, sweeps and early looks, on real runs."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from experiments.commands import TINY, TINY_SETTINGS, command, numbers, stored, succeed

import replaybench
from replaybench.analysis.plan import read_plan
from replaybench.running import worker

pytestmark = pytest.mark.usefixtures("here")
COMPARE = ("compare", *TINY, "--select", "margin", "--jobs", 1, "--out", "out")


def test_each_arm_is_tuned_alike_on_validation_data_and_seeds_of_its_own(no_report):
    ran = succeed(*COMPARE, "--seed", 2001, "--seeds", 1, "--tune", "lr=1e30,0.0001,0.1", "--controls")
    results, [section] = stored("out"), read_plan("out").sections
    for arm in section.arms[:2]:
        tried = {trial.settings["lr"]: [results[run] for run in trial.runs] for trial in arm.tuning.trials}
        for rate, runs in tried.items():
            found = [(run["spec"]["lr"], run["spec"]["seed"], run["spec"]["evaluate_on"]) for run in runs]
            assert found == [(rate, seed, "validation") for seed in (2000, 2002, 2003)]
        assert np.mean([run["metrics"]["accuracy"] for run in tried[0.1]]) > np.mean(
            [run["metrics"]["accuracy"] for run in tried[0.0001]]
        )
    finals = [results[run]["spec"] for arm in section.arms for run in arm.runs]
    assert [(spec["lr"], spec["evaluate_on"]) for spec in finals] == [(0.1, "test")] * 5
    assert "lr=1e+30: diverged" in ran.out and "edge" not in ran.out


def test_tuning_follows_the_metric_warns_at_the_edge_and_skips_arms_without_the_setting(no_report, caplog):
    call = {"method": ["replay", "finetune"], "seeds": 1, "tune": {"replay_batch": [1, 20]}, "metric": "forgetting"}
    records = replaybench.compare(**call, jobs=1, out="out", **TINY_SETTINGS)
    assert [record["replay_batch"] for record in records] == [20, None]
    assert len(stored("out")) == 2 * 3 + 2 and "replay_batch=20 for random" in caplog.text
    again = ("--method", "replay,finetune", "--seeds", 1, "--tune", "replay-batch=1,20", "--metric", "forgetting")
    printed = " ".join(succeed("compare", *TINY, *again, "--out", "out").out.split())
    assert "edge of its grid, so a better value may lie beyond: replay_batch=20 for random." in printed


def test_a_sweep_gives_one_table_and_one_plot_and_report_can_relabel_them():
    ran = succeed(*COMPARE, "--seeds", 2, "--sweep", "memory=10,30", "--label", "margin:hard=Margin & co")
    means = [
        np.mean([run["metrics"]["accuracy"] for run in stored("out").values() if run["spec"].items() >= entry.items()])
        for entry in ({"select": "margin:hard", "memory": memory} for memory in (10, 30))
    ]
    [row] = [line.split() for line in ran.out.splitlines() if line.startswith("Margin & co  ")]
    assert [row[3], row[7]] == [f"{100 * mean:.1f}" for mean in means]
    stem = "01-mnist-5k-by-memory-sweep"
    assert "Margin &amp; co" in Path(f"out/figures/{stem}.svg").read_text(encoding="utf-8")
    assert r"Margin \& co & " in Path(f"out/tables/{stem}.tex").read_text(encoding="utf-8")
    succeed("report", "out", "--metric", "forgetting", "--label", "random=ER")
    table = csv.DictReader(Path(f"out/tables/{stem}.csv").read_text(encoding="utf-8").splitlines())
    rows = [(entry["memory"], entry["strategy"], entry["verdict_on"]) for entry in table]
    assert rows == [(memory, label, "forgetting") for memory in ("10", "30") for label in ("ER", "Margin & co")]
    assert "no run in out has anytime_accuracy" in command("report", "out", "--metric", "anytime").err


def test_ctrl_c_prints_what_is_known_of_every_arm(monkeypatch, trained):
    def interrupted(run, *arguments, execute=worker.output_of):
        if len(trained) == 8:
            signal.raise_signal(signal.SIGINT)
        return execute(run, *arguments)

    monkeypatch.setattr(worker, "output_of", interrupted)
    ran = command(*COMPARE, "--seeds", 20)
    assert ran.code == 130 and "Known so far, from 8 of 40 runs" in ran.out
    mean = np.mean([run["metrics"]["accuracy"] for run in stored("out").values() if run["spec"]["select"] != "random"])
    assert f"margin:hard {100 * mean:.1f} ±" in " ".join(ran.out.split())
    assert "allow for a look after every seed" in " ".join(ran.out.split())


def as_the_first_release_left_it(path):
    result = json.loads(path.read_text())
    del result["items"], result["metrics"]["steady_accuracy"]
    path.write_text(json.dumps(result))


def test_a_run_without_steady_accuracy_is_repeated_only_when_asked_and_loses_nothing(no_report, trained, monkeypatch):
    compare = ("compare", *TINY, "--select", "random", "--seeds", 1, "--jobs", 1, "--out", "out")
    succeed(*compare, "--omega", "--save-model")
    whole, [path] = numbers("out"), Path("out/runs").glob("random-*")
    as_the_first_release_left_it(path)
    older = path.read_text()
    assert "cover seeds alone" in " ".join(succeed(*compare).out.split()) and len(trained) == 2
    assert "1 run, 1 to do" in succeed(*compare, "--metric", "steady", "--dry-run").out
    with monkeypatch.context() as patch:
        patch.setattr(worker, "output_of", lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        assert command(*compare, "--metric", "steady").code == 130
    assert path.read_text() == older
    succeed(*compare, "--metric", "steady")
    assert numbers("out") == whole and len(trained) == 3


def test_tuning_and_sweeps_reach_the_keywords_of_a_function(no_report, tmp_path):
    score = tmp_path / "mine.py"
    score.write_text("def score(pool, view, rng, sign=1, noise=0.0):\n    return sign * view.losses(pool) + noise\n")
    grids = "--tune", "sign=-1,1", "--sweep", "noise=0,0.5"
    ran = succeed("compare", *TINY, "--select", f"{score}:score", *grids, "--seeds", 1, "--jobs", 1, "--out", tmp_path)
    assert "sign=-1: " in ran.out and "noise=0.5" in ran.out
    records = [record for record in replaybench.load_results(tmp_path) if record["evaluate_on"] == "validation"]
    assert {(record["sign"], record["noise"]) for record in records} == {(-1, 0), (1, 0), (-1, 0.5), (1, 0.5)}
    assert json.loads((tmp_path / "plan.json").read_text())["sections"][0]["arms"][0]["tuning"] is None
