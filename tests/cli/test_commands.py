import io
import json
import re
import runpy
import shlex

import numpy as np
import pytest
import torch
from experiments.commands import PATIENCE, TINY, process, stored, succeed
from PIL import Image

from replaybench.cli import main
from replaybench.data.sources import DATA_SETS
from replaybench.experiments.designer import Designer
from replaybench.methods.table import METHODS
from replaybench.selection.strategies import RECIPES
from replaybench.spec import Spec

pytestmark = pytest.mark.usefixtures("here")
COMPARE = ("compare", *TINY, "--jobs", 1, "--out", "out")
MODEL = """
from torch import nn
print("loading")
def build(shape, n_classes):
    print("building")
    return nn.Sequential(nn.Flatten(), nn.Linear(784, n_classes))
"""


def arms(here):
    [section] = json.loads((here / "out" / "plan.json").read_text())["sections"]
    return {arm["label"]: arm for arm in section["arms"]}


def test_help_loads_no_torch():
    with process("-X", "importtime", "-m", "replaybench", "compare", "--help") as started:
        out, imports = started.communicate(timeout=PATIENCE)
    assert started.returncode == 0 and "--replay-batch" in out
    assert "typer" in imports and "torch" not in imports


def test_json_is_the_result_file_alone_and_the_saved_model_gives_its_accuracy(here):
    (here / "net.py").write_text(MODEL)
    ran = succeed("run", "--tasks", 2, "--model", "net.py:build", "--save-model", "--json", "--out", "out")
    [path] = (here / "out" / "runs").iterdir()
    assert ran.out == path.read_text()
    assert "task 2: classes 5, 6, 7, 8, 9; 2,000 samples to learn and 500 to test on" in ran.err
    result, run = json.loads(ran.out), Designer().run_for({"tasks": 2})
    assert result["spec"].keys() == Spec.model_fields.keys()
    model = runpy.run_path("net.py")["build"](None, 10)
    model.load_state_dict(torch.load(here / "out" / result["files"]["model.pt"], weights_only=True))
    for task, accuracy in zip(run.tasks, result["accuracy_matrix"][-1], strict=True):
        predicted = model(torch.from_numpy(run.dataset.take(task.test)) / 255).argmax(1).numpy()
        assert np.mean(predicted == run.dataset.y[task.test]) == pytest.approx(accuracy)


def test_every_flag_reaches_the_spec():
    given = {"memory": 30, "candidates": 7, "replay_batch": 3, "batch": 4, "lr": 0.02, "seed": 5, "threads": 2}
    given |= {"select": "margin:easy", "eval_every": 2, "image_size": 14, "scoring_norm": "batch", "model": "mlp"}
    flags = [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)]
    ran = succeed("run", *TINY, "--lr", 9, *flags, "--set", "weight-decay = 0.5", "--json")
    assert json.loads(ran.out)["spec"].items() >= (given | {"weight_decay": 0.5, "samples_per_task": 20}).items()
    assert "warning: --lr is given more than once" in ran.err
    assert "warning: scoring_norm changes nothing here" in ran.err


def test_a_diverged_run_says_so_and_has_no_metrics(no_report):
    ran = succeed("run", *TINY, "--lr", 1e30, "--out", "out")
    assert "diverged in task 1" in ran.out and "warning: diverged" in ran.err
    assert [(result["status"], result["metrics"]) for result in stored("out").values()] == [("diverged", {})]
    assert "diverged" in succeed(*COMPARE, "--select", "mir", "--lr", 1e30, "--seeds", 2).out


def test_run_prints_every_share_as_a_percentage():
    printed = succeed("run", *TINY, "--out", "out").out
    [result] = stored("out").values()
    shares = [*np.ravel(result["accuracy_matrix"]), *result["metrics"].values()]
    assert sorted(re.findall(r"\S+%", printed)) == sorted(f"{100 * share:z.1f}%" for share in shares)
    assert not re.search(r"\b0\.\d{3}", printed)


def test_compare_adds_the_baseline_and_prints_the_stored_means(here, no_report):
    ran = succeed(*COMPARE, "--select", "mir", "--select", "entropy", "--seeds", 3, "--seed", 4)
    assert list(arms(here)) == ["random", "mir", "entropy:hard"]
    for label, arm in arms(here).items():
        runs = [stored("out")[run_id] for run_id in arm["runs"]]
        assert [(run["spec"]["select"], run["spec"]["seed"]) for run in runs] == [(label, seed) for seed in (4, 5, 6)]
        row = next(line for line in ran.out.splitlines() if line.startswith(f"{label}  "))
        assert f"{100 * np.mean([run['metrics']['accuracy'] for run in runs]):.1f} ±" in row


@pytest.mark.parametrize("more", [(), ("--set", "control=class-matched")])
def test_compare_takes_the_first_papers_strategies_or_all(monkeypatch, more):
    def planned(*select):
        lines = succeed(*COMPARE, *more, *select, "--dry-run").out.splitlines()
        return {line.split()[0].rstrip(",") for line in lines if line.endswith(" s")}

    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    scores = {f"{name}:{end}" for name in ("entropy", "confidence", "margin", "bald") for end in ("easy", "hard")}
    assert planned() == scores | {"random", "kmeans", "coreset", "mir", "placebo"}
    assert {name.partition(":")[0] for name in planned("--select", "all")} == set(RECIPES)


def test_select_all_leaves_out_what_cannot_run(monkeypatch):
    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    ran = succeed(*COMPARE, "--method", "generative", "--select", "all", "--dry-run")
    assert "generative mir" in ran.out and "max-time" not in ran.out
    assert "max-time is left out: max-time needs stored items" in ran.err


def test_a_dry_run_counts_the_runs_that_would_be_repeated(here, no_report, monkeypatch):
    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    command = (*COMPARE, "--select", "random", "--seeds", "2", "--out", "out")
    succeed(*command)
    assert "2 runs, 2 to do" in succeed(*command, "--save-model", "--dry-run").out
    (damaged := next(here.glob("out/runs/*.json"))).write_text("{")
    assert "2 runs, 1 to do" in succeed(*command, "--dry-run").out
    assert damaged.exists()


def test_omega_is_relative_to_the_offline_run_of_the_same_seed(here, no_report, trained):
    def assert_omegas():
        results, planned = stored("out"), arms(here)
        for label, arm in planned.items():
            for run_id, offline_id in zip(arm["runs"], planned["offline"]["runs"], strict=True):
                streamed, offline = (np.mean(results[key]["accuracy_matrix"], axis=1) for key in (run_id, offline_id))
                assert results[run_id]["metrics"]["omega"] == pytest.approx(np.mean(streamed / offline)), label

    succeed(*COMPARE, "--select", "random", "--seeds", 2, "--omega")
    assert "Omega" in succeed(*COMPARE, "--select", "mir", "--seeds", 2, "--omega", "--memory", 20).out
    assert sum(run_id.startswith("offline") for run_id in trained) == 2
    assert_omegas()
    other_reference = (*COMPARE, "--select", "mir", "--seeds", 2, "--omega", "--memory", 20, "--set", "patience=1")
    succeed(*other_reference, "--shard", "1/6")
    assert not any("omega" in stored("out")[run_id]["metrics"] for run_id in arms(here)["mir"]["runs"])
    succeed(*other_reference)
    assert_omegas()


def test_controls_explain_each_strategy_but_random(here, no_report):
    ran = succeed(*COMPARE, "--select", "mir", "--seeds", 2, "--controls")
    controls = {arm["control"]: arm for arm in arms(here).values() if arm["explains"] == "mir"}
    assert list(controls) == ["placebo", "class-matched", "compute-matched"] and len(arms(here)) == 5
    for name, arm in controls.items():
        assert [stored("out")[run_id]["spec"]["control"] for run_id in arm["runs"]] == [name, name]
        assert name in ran.out.lower()


def test_tensorboard_gets_finished_runs_too(here):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    succeed("run", *TINY, "--out", "out")
    succeed("run", *TINY, "--out", "out", "--tensorboard")
    [(run_id, result)] = stored("out").items()
    [logged] = events.EventAccumulator(str(here / "out" / "tensorboard" / run_id)).Reload().Scalars("metrics/accuracy")
    assert logged.value == pytest.approx(result["metrics"]["accuracy"])


def test_a_table_survives_an_ascii_locale(monkeypatch, no_report):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit) as ended:
        main([*map(str, COMPARE), "--select", "random", "--seeds", "2"])
    assert not ended.value.code and rb" \xb1 " in written.getvalue()


def test_list_gives_a_line_to_each_name():
    first_words = [line.split()[0] for line in succeed("list").out.splitlines() if line.startswith("  ")]
    assert {*RECIPES, *METHODS, *DATA_SETS} <= set(first_words)
    assert Spec.model_fields.keys() <= set(succeed("list", "--settings").out.split())


COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red [b]": (200, 0, 0), "yellow": (200, 200, 0)}


@pytest.fixture
def photos(here):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (here / "photos" / name).mkdir(parents=True)
        for number in range(25):
            pixels = (rng.integers(0, 40, (16, 16, 3)) + colour).astype(np.uint8)
            Image.fromarray(pixels).save(here / "photos" / name / f"{number}.png")
    return "photos"


def test_inspect_shows_each_class_and_draws_it(here, photos):
    ran = succeed("data", "inspect", photos)
    for name in COLOURS:
        row = next(line for line in ran.out.splitlines() if line.startswith(name))
        assert sum(map(int, row.split()[-3:])) == 25
    sheet = np.asarray(Image.open(here / "contact-sheet.png").convert("RGB")).astype(int)
    for colour in COLOURS.values():
        assert (np.abs(sheet - colour - 20).max(axis=2) <= 20).sum() >= 16 * 16


def test_compare_on_an_image_folder_writes_a_report_that_report_rebuilds(here, photos):
    arguments = ["compare", "--data", photos, "--model", "mlp", "--select", "mir", "--seeds", "2", "--jobs", "1"]
    report = here / "replaybench-results" / "report.html"
    assert succeed(*arguments).out.endswith("Report: replaybench-results/report.html\n")
    first = report.read_text()
    assert shlex.join(["replaybench", *arguments]) in first
    report.unlink()
    succeed("report", "replaybench-results")
    assert report.read_text() == first
