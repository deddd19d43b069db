"""Runs under the graph engine take turns in one process, and give what they give alone."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
from experiments.commands import command, numbers, succeed
from internals import comparable, run_for
from streams import GREY, noisy_net

from replaybench.experiments.designer import Designer
from replaybench.running import executors, worker
from replaybench.running.execution import Execution
from replaybench.running.result import execute
from replaybench.running.runner import Runner
from replaybench.training import loop
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.engine import group

pytestmark = pytest.mark.usefixtures("here", "no_report")
GRAPH = (
    "--samples-per-task",
    40,
    "--tasks",
    2,
    "--set",
    "test_per_task=50",
    "--device",
    "cpu",
    "--set",
    "engine=graph",
)


@pytest.fixture
def turns(monkeypatch):
    """The id of the run that each step belonged to."""
    ids, update, step = [], loop.GraphEngine._update, loop.step

    def planned(engine, *arguments):
        ids.append(engine._learner.run.id)
        return update(engine, *arguments)

    monkeypatch.setattr(loop.GraphEngine, "_update", planned)
    monkeypatch.setattr(loop, "step", lambda learner, *rest: (ids.append(learner.run.id), step(learner, *rest)))
    return ids


def test_interleaved_runs_equal_runs_that_go_alone(here, turns):
    """Three share a first task, two draw dropout masks from the global generator, and one diverges."""
    arms = [{"select": name} for name in ("random", "mir", "aser")] + [{"select": "max-loss"}, {"lr": 1e12}]
    arms += [{"model": noisy_net, "seed": seed} for seed in (0, 1)]
    runs = [run_for(engine="graph", batch=2, **arm) for arm in arms]
    assert len({run.first_task_key() for run in runs[:3]}) == 1
    with Runner(Execution(here / "out", jobs=1, save_model=True)) as runner:
        ended = runner.train(runs)
    assert max(len(set(turns[start : start + 7])) for start in range(len(turns))) >= 6
    assert not ended.failures and ended.results[runs[4].id]["status"] == "diverged"
    for run in runs:
        alone = execute(run, Checkpoints(), save_model=True)
        assert comparable(runner.folder.output(ended.results[run.id])) == comparable(alone)


def test_one_runs_failure_spares_its_group(here):
    runs = [run_for(engine="graph", select=select) for select in (lambda pool, view, rng: 1 / 0, "entropy")]
    with Runner(Execution(here / "out", jobs=1)) as runner:
        ended = runner.train(runs)
    assert list(ended.results) == [runs[1].id] and "ZeroDivisionError" in ended.failures[runs[0].id]


def test_a_lost_group_is_tried_again_run_by_run(here, monkeypatch):
    runs, sizes = [run_for(engine="graph", seed=seed) for seed in range(3)], []

    def dying_with_the_second(members, *arguments):
        sizes.append(len(members))
        if runs[1].id in [run.id for run, _ in members]:
            return [worker.Reply(status="lost", reason="its worker process died")] * len(members)
        return worker.train(members, *arguments)

    monkeypatch.setattr(executors, "train", dying_with_the_second)
    with Runner(Execution(here / "out", jobs=1)) as runner:
        assert list(runner.train(runs).failures) == [runs[1].id]
    assert sizes == [3, 1, 1, 1]


def test_a_group_shrinks_after_running_out_of_memory(here, monkeypatch):
    live, most, output_of = set(), [], worker.output_of

    def on_a_small_card(run, *arguments):
        live.add(run.id)
        most.append(len(live))
        try:
            if len(live) > 2 or run.spec.seed == 4:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return output_of(run, *arguments)
        finally:
            live.remove(run.id)

    monkeypatch.setattr(worker, "output_of", on_a_small_card)
    runs = [run_for(engine="graph", batch=2, seed=seed) for seed in range(5)]
    with Runner(Execution(here / "out", jobs=1)) as runner:
        ended = runner.train(runs)
    assert ended.results.keys() == {run.id for run in runs[:4]} and most.count(3) == 1
    assert "out of memory" in ended.failures[runs[4].id]  # It does not fit even alone.


@pytest.mark.parametrize(("free", "fits"), [(500, False), (700, True)])
def test_another_run_starts_only_with_room_for_it(monkeypatch, free, fits):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 2000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 900)
    assert group.has_room_for_another(torch.device("cuda"), 3) == fits


def test_ctrl_c_saves_every_run_of_a_group(here, turns, monkeypatch):
    compare = ("compare", *GRAPH, "--batch", 2, "--select", "mir", "--seeds", 2, "--jobs", 1, "--save-model")
    succeed(*compare, "--out", "whole")
    every_step, save_if_due = len(turns), Checkpoints.save_if_due

    def interrupting(checkpoints, learner):
        if len(turns) > 1.5 * every_step:
            patch.undo()
            os.kill(os.getpid(), signal.SIGINT)
        save_if_due(checkpoints, learner)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_if_due", interrupting)
        assert command(*compare, "--out", "out").code == 130
    assert len(turns) < 2 * every_step
    succeed(*compare, "--out", "out")
    assert len(turns) == 2 * every_step and numbers("out") == numbers("whole")


def test_jobs_follow_the_gpus_and_each_worker_gets_its_own(here, monkeypatch):
    def width(device, jobs=None):
        return Execution(here, jobs).width([Designer().run_for({"data": GREY, "device": device})])

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    assert [width("auto"), width("cuda"), width("cuda:1"), width("cpu"), width("cuda", jobs=6)] == [3, 3, 1, 64, 6]
    given = []

    class Pool:
        def __init__(self, workers, initargs, **options):
            given.append(initargs[-1])

        def submit(self, *arguments):
            return SimpleNamespace(done=lambda: False)

    monkeypatch.setattr("loky.ProcessPoolExecutor", Pool)
    processes = executors.LocalProcesses(6, gpus=3)
    for _ in range(6):
        processes.submit([])
    assert given == [0, 1, 2, 0, 1, 2]


def test_a_dry_run_says_which_arms_go_a_step_at_a_time(monkeypatch):
    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    lines = succeed("compare", *GRAPH, "--select", "mir,aser", "--seeds", 1, "--dry-run").out.splitlines()
    assert [line for line in lines if "at a time" in line] == [
        "aser goes a step at a time: select=aser needs the CPU in the middle of a step."
    ]


def test_an_error_that_is_raised_frees_the_locks_of_its_group(here):
    runs = [run_for(engine="graph", batch=1, select=select) for select in ("entropy", lambda pool, view, rng: 1 / 0)]
    with pytest.raises(ZeroDivisionError) as kept:
        worker.train([(run, worker.Attempt(here / "out")) for run in runs[::-1]], lambda: False, raises=True)
    assert not list(here.glob("out/runs/*.json"))
    [reply] = worker.train([(runs[0], worker.Attempt(here / "out"))], lambda: False)
    assert reply.status == "done" and kept.value.__traceback__
