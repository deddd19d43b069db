from pathlib import Path

import numpy as np
import pytest
from experiments.commands import succeed

import replaybench
from replaybench.experiments import recommendation
from replaybench.experiments.designer import Designer


@pytest.fixture
def settings(gpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, letters in ("old.txt", "abcd "), ("new.txt", "wxyz "):
        Path(name).write_text("".join(np.random.default_rng(0).choice(list(letters), 40_000)))
    return {"data": "old.txt,new.txt", "model": f"hf:{gpt}", "target": "next-token", "max_tokens": 8}


def test_a_language_model_is_told_how_much_to_replay_and_a_repeat_finds_its_runs(settings, monkeypatch):
    monkeypatch.setattr("replaybench.experiments.findings.report_on", lambda plan, out: out)
    monkeypatch.setattr(recommendation, "FEWEST_SEEDS", 2)
    settings |= {"samples_per_task": 64, "test_per_task": 8}
    given = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    command = ("recommend", *given, "--lr", 0.05, "--metric", "old-loss", "--jobs", 1, "--out", "out")
    printed = " ".join(succeed(*command).out.split())
    assert "replay_dataset=old, replay_share=0.25" in printed and "per_device_train_batch_size=6" in printed
    assert "Old loss New loss" in printed and "Selection" in printed and "accuracy" not in printed.lower()
    records = replaybench.load_results("out")
    assert {(record["evaluate_on"], record["pretrained_tasks"]) for record in records} == {("validation", 1)}
    assert sorted(record["replay_share"] for record in records) == sorted([0, 0.01, 0.05, 0.25, 0.25] * 2)
    assert all(bool(record["stored_bytes"]) == bool(record["replay_share"]) for record in records)
    assert " ".join(succeed(*command).out.split()) == printed


def test_a_budget_that_is_too_short_gives_no_advice_from_a_shorter_stream(settings, monkeypatch):
    monkeypatch.setattr("replaybench.running.runner.Runner.is_out_of_time", True)
    advice = replaybench.recommend(**settings, budget="1s", jobs=1)
    assert not advice["decided"] and "with a budget of about" in advice["reason"]
    assert advice["settings"] == settings | {"select": "random", "replay_share": 0.25, "pretrained_tasks": 1}


def test_a_fine_tuned_classifier_races_only_what_runs_on_it(bert):
    given = {"data": (["ab", "cd", "ef", "gh"] * 10, [0, 1, 2, 3] * 10), "model": f"hf:{bert}", "tasks": 2}
    plain = Designer().run_for(given)
    assert list(recommendation._recipes(plain)) == ["random, averaged weights"]
    for select in recommendation.shortlist(plain):
        assert replaybench.run(**given, select=select)["status"] == "finished"
    assert replaybench.recommend(**given, budget=0)["choice"] == "random"


def test_the_controls_run_on_a_fine_tuned_classifier(bert):
    given = {"data": ([f"{word} {n}" for n in range(10) for word in "abcd"], [0, 1, 2, 3] * 10), "model": f"hf:{bert}"}
    records = replaybench.compare(["entropy"], **given, tasks=2, controls=True, seeds=1, jobs=1)
    assert [record["control"] for record in records] == [None, None, "placebo", "class-matched", "compute-matched"]


def test_the_controls_run_on_a_language_model(settings):
    small = {"samples_per_task": 16, "test_per_task": 4, "replay_batch": 2}
    records = replaybench.compare(["loss"], **settings, **small, controls=True, seeds=1, jobs=1)
    assert {record["status"] for record in records} == {"finished"} and records[-1]["control"] == "compute-matched"
