"""The graph engine without a GPU. A recording of `update` stands in for a CUDA graph."""

import itertools

import numpy as np
import pytest
import torch
from internals import comparable, learner_for, resumed_after_every_step, run_for
from streams import COLOUR, GREY, PUZZLES, noisy_net
from torch import nn
from training.recording import recorded

from replaybench import Loss, parts
from replaybench.memory.policies import POLICIES
from replaybench.methods.table import LOSSES, METHODS
from replaybench.running.result import execute
from replaybench.selection.strategies import RECIPES
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.engine import capturable, graph
from replaybench.training.engine.capturable import why_not_captured
from replaybench.training.engine.planning import Planner


def normed_net(shape, n_classes):
    layers = [nn.Flatten(), nn.Linear(int(np.prod(shape)), 16), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(16, n_classes))


NORMED = {"model": normed_net, "batch": 5}
SMALL = {"memory": 24, "replay_batch": 3, "batch": 5}
REPLAY = NORMED | SMALL | {"candidates": 6}
ON_THE_HOST = {"generative", "ncm", "slda", "grasp", "aser", "aser-even", "mir-least", "gss", "mkd", "bic", "wa"}
CASES = {
    **{f"select {name}": NORMED | SMALL | {"select": name} for name in RECIPES if name.startswith(("min-", "max-"))},
    **{f"select {name}": REPLAY | {"select": name} for name in RECIPES if not name.startswith(("min-", "max-"))},
    **{f"method {name}": NORMED | {"method": name} for name, method in METHODS.items() if not method.defined_by},
    **{f"loss {name}": REPLAY | {"loss": name, "crop": 1, "flip": True} for name in LOSSES},
    **{f"keep {name}": REPLAY | {"keep": name, "select": "max-loss:top", "loss": "der++"} for name in POLICIES},
    "method progressive": {"method": "progressive", "test_mask": "task", "batch": 5},
    **{f"method {name}": {"method": name, "batch": 5} for name in ("ncm", "slda")},
    "method gdumb": NORMED | {"method": "gdumb", "epochs": 1, "memory": 30, "lr_restarts": False},
    "method offline": NORMED | {"method": "offline", "epochs": 3, "patience": 1},
    "gdumb with cutmix": NORMED | {"method": "gdumb", "data": COLOUR, "epochs": 4, "memory": 10, "lr_restarts": False},
    "scr with its review": SMALL | {"method": "scr", "data": COLOUR, "model": "mlp", "memory": 7},
    "ewc by its gradient": NORMED | {"method": "ewc", "momentum": 0.5, "epochs": 1},
    "easy and in proportion": REPLAY | {"select": "bald:easy:proportional"},
    "balanced and blind": NORMED | SMALL | {"select": "min-replays:balanced"},
    "placebo that updates": REPLAY | {"select": "mir", "control": "placebo", "scoring_norm": "update"},
    "mir with momentum": REPLAY | {"select": "mir", "momentum": 0.5, "scoring_norm": "batch", "loss_scale": "tasks"},
    "every lever": REPLAY
    | {"select": "loss", "loss": "er-ace", "updates": 2, "average": 0.2, "passes": "joint", "eval_every": 4},
    "after a base": NORMED | {"select": "min-margin", "memory": "unbounded", "base_epochs": 1, "freeze_norm": True},
    **{f"mlp {name}": SMALL | {"select": name, "candidates": 6} for name in ("random", "mir", "max-loss")},
    "mlp, mir under adamw": SMALL | {"select": "mir", "optimizer": "adamw", "candidates": 6},
    "features": REPLAY | {"data": (GREY["train"][0].reshape(90, -1).astype("float32"), GREY["train"][1])},
    "resnet": SMALL
    | {"data": COLOUR, "select": "mir", "tasks": 2, "samples_per_task": 16, "batch": 4, "candidates": 4},
    "puzzles": PUZZLES | {"select": "max-loss", "loss": "der++", "base_epochs": 1, "replay_batch": 2, "tasks": 2},
    "rotated, by steps": REPLAY | {"scenario": "rotated", "tasks": 2, "steps_per_task": 6, "storing": "task-share"},
    "warped": REPLAY | {"warp": 0.2},
    "bf16": REPLAY | {"select": "entropy", "precision": "bf16"},
}
CAPTURABLE = [case for case in CASES if case.split()[-1] not in ON_THE_HOST]


@pytest.fixture
def replays(monkeypatch):
    """Captures by recording, and counts the replays."""
    count = []

    def capture(work):
        replay = recorded(work)
        return lambda: count.append(1) or replay()

    monkeypatch.setitem(graph.CAPTURES, "cpu", capture)
    return count


def numbers(output):
    result, files = comparable(output)
    return result | {"id": None, "spec": None, "files": None}, files


def plain_and_graph(settings):
    return [numbers(execute(run_for(**settings, engine=engine), Checkpoints(), True)) for engine in ("plain", "graph")]


@pytest.mark.parametrize("case", CAPTURABLE)
def test_a_run_of_replayed_recordings_needs_no_host_and_equals_the_plain_one(case, replays, caplog):
    assert why_not_captured(run_for(**CASES[case], engine="graph")) is None
    plain, replayed = plain_and_graph(CASES[case])
    assert "capture failed" not in caplog.text
    assert plain[0]["status"] == "finished" and len(replays) >= 3
    assert replayed == plain


@pytest.mark.parametrize("case", ["every lever", "keep reservoir", "select kmeans", "select aser", "method generative"])
def test_planning_ahead_without_captures_equals_the_plain_run(case):
    plain, planned = plain_and_graph(CASES[case])
    assert planned == plain


@pytest.mark.parametrize("case", ["every lever", "keep ring"])
def test_a_graph_run_resumes_exactly(case, replays, tmp_path):
    run = run_for(**CASES[case], engine="graph")
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(execute(run, Checkpoints(), True))


@pytest.mark.parametrize("select", ["random", "entropy", "kmeans", "max-loss"])
def test_a_graph_run_that_diverges_is_reported(select, replays):
    plain, replayed = plain_and_graph(SMALL | {"select": select, "lr": 1e12})
    assert replayed[0]["status"] == plain[0]["status"] == "diverged"


def claiming(weight):
    """A loss that says that it needs no host."""

    class Planted(Loss):
        needs_host, calls = False, 0

        def new(self, step, batch):
            return super().new(step, batch) * weight(self, batch)

    return {"loss": Planted}


def warming_up(self, batch):
    self.calls += 1
    return min(1.0, self.calls / 100)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (claiming(lambda self, batch: batch.x.max().item()), "reads a value"),
        (claiming(lambda self, batch: 1 if batch.x.max() > 0 else 2), "reads a value"),
        (claiming(lambda self, batch: batch.y.tolist()[0] + 1), r"by tolist"),
        (claiming(lambda self, batch: len(batch.y.unique())), "shape in a step depends on values"),
        (claiming(lambda self, batch: batch.x[batch.y > 0].mean()), "shape in a step depends on values"),
        (claiming(lambda self, batch: torch.from_numpy(np.ones(2)).mean()), "from data on the CPU"),
        (claiming(lambda self, batch: batch.x[np.arange(2)].mean()), "a list or a NumPy array"),
        (claiming(warming_up), "Python value that changes"),
        ({"model": noisy_net}, "random numbers"),
        ({"method": "gdumb"}, "would freeze the learning rate"),
        ({"select": lambda pool, view, rng: pool.ids}, "select=<lambda> needs the CPU"),
        ({"select": "loss:balanced"}, "select=loss:balanced needs"),
        ({"select": "loss", "control": "class-matched"}, "control=class-matched needs"),
        *((CASES[case], f"{case.replace(' ', '=')} needs") for case in CASES if case not in CAPTURABLE),
    ],
)
def test_what_a_graph_could_not_repeat_is_found_and_named(settings, reason):
    assert reason in why_not_captured(run_for(**settings, engine="graph"))


@pytest.fixture
def unwatched(monkeypatch):
    monkeypatch.setattr(capturable, "watch_steps", lambda run: None)
    monkeypatch.setattr(capturable, "_REASONS", {})


def test_replaying_a_recording_shows_a_frozen_number(replays, unwatched, monkeypatch):
    """The planted fault: the averaging rate reaches the step as a Python number. The first replay is not checked."""
    monkeypatch.setattr("replaybench.training.step.blend", lambda *given: parts.blend(*given[:2], float(given[2])))
    monkeypatch.setattr(graph, "_agree", lambda *_: True)
    plain, replayed = plain_and_graph(REPLAY | {"average": 0.01})
    assert replays and replayed[1]["model.pt"] != plain[1]["model.pt"]


def failing_capture(work):
    work()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("settings", "capture", "warning"),
    [
        (claiming(lambda self, batch: batch.x.mean().item()), recorded, "differs from a plain step"),
        ({"select": "max-loss", "loss": "der++", "momentum": 0.5}, failing_capture, "not permitted"),
    ],
)
def test_a_graph_that_fails_its_check_leaves_the_plain_result(
    settings, capture, warning, unwatched, monkeypatch, caplog
):
    monkeypatch.setitem(graph.CAPTURES, "cpu", capture)
    plain, fallen_back = plain_and_graph(REPLAY | settings)
    assert [warning in line for line in caplog.messages if "without graphs" in line] == [True]
    assert fallen_back == plain


def test_runs_share_one_copy_of_the_data():
    first, second = (learner_for(seed=seed) for seed in (0, 1))
    for learner in (first, second):
        Planner(learner)
    assert first.network.inputs._resident is second.network.inputs._resident


def test_shapes_that_keep_changing_are_not_captured(monkeypatch):
    captures = itertools.count()
    monkeypatch.setitem(graph.CAPTURES, "cpu", lambda work: (next(captures), recorded(work))[1])
    growing = {"select": "loss", "candidates": "all", "memory": "unbounded", "exclude_current": False, "tasks": 1}
    plain, replayed = plain_and_graph(NORMED | growing | {"replay_first_task": True, "updates": 3})
    assert replayed == plain and next(captures) == 0
