"""The files in format1/ were written by the first release, and every later one must open them. Never rewrite them."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import replaybench
from replaybench.analysis.plan import read_plan
from replaybench.analysis.results import read_results
from replaybench.analysis.summary import summarise
from replaybench.experiments.designer import Designer
from replaybench.experiments.study import open_study
from replaybench.running.execution import Execution
from replaybench.running.runner import Runner

FILES = Path(__file__).with_name("format1")
CHECKPOINTED = {"image_size": 4, "samples_per_task": 40, "tasks": 2, "memory": 10, "momentum": 0.5, "device": "cpu"}


def tiny(shape, n_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, n_classes))


def test_the_results_and_the_plan_still_open():
    accuracies = {record["method"]: record["accuracy"] for record in replaybench.load_results(FILES)}
    assert accuracies == pytest.approx({"replay": 0.11, "finetune": 0.16})
    [section] = summarise(read_plan(FILES), read_results(FILES))
    assert [(arm.label, arm.paper) for arm in section.arms] == [("random", {"accuracy": 0.5}), ("no replay", {})]


def test_the_study_file_still_means_the_same_runs(monkeypatch):
    # The file names the CPU, which is in an id only where `auto` is something else.
    monkeypatch.setattr("replaybench.training.run.device_of", lambda name: torch.device("cuda"))
    stored = {record["method"]: record for record in replaybench.load_results(FILES)}
    runs = open_study(FILES / "study.toml", {}).design().runs()
    assert [run.spec.method for run in runs] == ["replay", "finetune"]
    for run in runs:
        assert run.id == stored[run.spec.method]["id"]
        for name in ("seed", "samples_per_task", "tasks", "test_per_task", "select"):
            assert run.settings[name] == stored[run.spec.method][name]


def test_the_checkpoint_still_resumes(tmp_path):
    """It was taken after the second of task 2's four steps."""
    run, done = Designer().run_for(CHECKPOINTED | {"model": tiny}), []
    with Runner(Execution(tmp_path, jobs=1, on_step=lambda tasks, total: done.append(tasks))) as runner:
        (tmp_path / "checkpoints").mkdir()
        shutil.copy(FILES / "run.ckpt", runner.folder.checkpoint_path(run.id))
        resumed = runner.train([run]).results[run.id]
    assert done == [1.75, 2]
    assert resumed["status"] == "finished" and resumed["accuracy_matrix"][0] == pytest.approx([0.2, 0.0])
