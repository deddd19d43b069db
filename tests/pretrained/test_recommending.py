from pathlib import Path

import numpy as np
import pytest
from experiments.commands import succeed

import replaybench
from replaybench.experiments import recommendation, replay_shares
from replaybench.experiments.designer import Designer
from replaybench.running.execution import Execution


@pytest.fixture
def settings(gpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, letters in ("old.txt", "abcd "), ("new.txt", "wxyz "):
        Path(name).write_text("".join(np.random.default_rng(0).choice(list(letters), 40_000)))
    return {"data": "old.txt,new.txt", "model": f"hf:{gpt}", "target": "next-token", "max_tokens": 8}


def test_a_language_model_is_told_how_much_to_replay_and_a_repeat_finds_its_runs(settings, monkeypatch):
    monkeypatch.setattr("replaybench.experiments.findings.report_on", lambda plan, out: out)
    monkeypatch.setattr(replay_shares, "FEWEST_SEEDS", 2)
    monkeypatch.setattr(replay_shares, "_affordable_sizes", lambda *_: {"samples_per_task": 64, "test_per_task": 8})
    given = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    command = ("recommend", *given, "--lr", 0.05, "--metric", "old-loss", "--jobs", 1, "--out", "out")
    printed = " ".join(succeed(*command).out.split())
    assert "replay_dataset=old, replay_share=0.25" in printed and "per_device_train_batch_size=6" in printed
    assert "Old loss New loss" in printed and "Selection" in printed and "accuracy" not in printed.lower()
    records = replaybench.load_results("out")
    assert {record["evaluate_on"] for record in records} == {"validation"}
    assert sorted(record["replay_share"] for record in records) == sorted([0, 0.01, 0.05, 0.25, 0.25] * 2)
    assert all(bool(record["stored_bytes"]) == bool(record["replay_share"]) for record in records)
    monkeypatch.delattr(replay_shares, "_affordable_sizes")
    assert " ".join(succeed(*command).out.split()) == printed


def test_the_stream_is_shortened_until_five_seeds_fit(settings, monkeypatch):
    designer = Designer()
    runs = [designer.run_for(settings, arm) for arm in replay_shares._arms(designer, settings, ["loss"]).values()]
    assert replay_shares._pace(runs[1]).choice > 0
    monkeypatch.setattr(replay_shares, "_pace", lambda run: replay_shares._Pace(step=2.7, choice=0.9, fixed=10))
    monkeypatch.setattr(replay_shares, "monotonic", lambda: 0)

    def sizes(seconds, **given):
        return replay_shares._affordable_sizes(runs, given, Execution(Path("out"), jobs=2), seconds)

    # 5 x (24 x 2.7 + 5 x (10 + (24 + 8) x 2.7) + 24 x 0.9) is 2,842 s, within four fifths of two workers' half hour.
    assert sizes(1800) == {"samples_per_task": 24 * 8, "test_per_task": 32}
    assert sizes(1)["samples_per_task"] == 16 * 8
    assert sizes(1e9) == {} and "samples_per_task" not in sizes(1800, samples_per_task=4000)


def test_a_fine_tuned_classifier_races_only_what_runs_on_it(bert):
    given = {"data": (["ab", "cd", "ef", "gh"] * 10, [0, 1, 2, 3] * 10), "model": f"hf:{bert}", "tasks": 2}
    plain = Designer().run_for(given)
    assert not recommendation._recipes(plain)
    for select in recommendation.shortlist(plain):
        assert replaybench.run(**given, select=select)["status"] == "finished"
    assert replaybench.recommend(**given, budget=0)["choice"] == "random"
