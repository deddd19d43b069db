"""A function that `judge` calls cannot save, so stopping gives it up at once."""

import os
import signal
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import loky
import psutil
import pytest
import torch
from experiments.commands import PATIENCE, TINY_SETTINGS, group_of, process, stored, wait_until

import replaybench
from replaybench.running.execution import Execution, gpus_of
from replaybench.running.executors import LocalProcesses
from replaybench.running.judged_run import JudgedRun, JudgedSpec

pytestmark = pytest.mark.usefixtures("no_report", "here")

ENDLESS = """
import os, pathlib, subprocess, time, replaybench

def train(seed):
    if list(pathlib.Path().glob("worker-*")):
        subprocess.Popen(["sleep", "600"])
    pathlib.Path(f"worker-{os.getpid()}").touch()
    try:
        time.sleep(600)
    finally:
        return {"accuracy": 0.0}

replaybench.judge(train, {"only": {}}, seeds=1, jobs=2, out="out")
"""


def workers():
    return {int(path.name.partition("-")[2]) for path in Path().glob("worker-*")}


def test_a_worker_ends_on_sigterm_and_with_a_killed_parent_and_so_do_its_children():
    with process("-c", ENDLESS) as parent:
        (first,) = wait_until(workers)
        os.kill(first, signal.SIGTERM)
        wait_until(lambda: len(workers()) == 2)  # The run gets a second try.
        assert not psutil.pid_exists(first)
        parent.kill()
        wait_until(lambda: not group_of(parent))
    assert not stored("out")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_breaks_into_the_function_and_what_it_then_returns_is_not_kept(number):
    def train(seed):
        with suppress(KeyboardInterrupt):
            if seed == 1:
                signal.raise_signal(number)
                Path("went on").touch()
        return {"accuracy": 1.0}

    with pytest.raises(KeyboardInterrupt) as stop:
        replaybench.judge(train, {"only": {}}, seeds=3, jobs=1, out="out")
    assert stop.value.args == (number,) and not Path("went on").exists()
    assert [result["spec"]["seed"] for result in stored("out").values()] == [0]


def test_ctrl_c_in_a_run_that_the_function_started_stops_judge_too():
    def interrupting(pool, view, rng):
        if not Path("sent").exists() and len(pool) > 10:  # Not in the trial of a few steps.
            Path("sent").touch()
            signal.raise_signal(signal.SIGINT)
        return pool.ids

    def train(seed):
        return replaybench.run(select=interrupting, **TINY_SETTINGS)["metrics"]

    with pytest.raises(KeyboardInterrupt):
        replaybench.judge(train, {"only": {}}, seeds=1, jobs=1, out="out")
    assert not stored("out")


def test_ctrl_c_does_not_wait_for_a_call_on_a_cluster():
    distributed = pytest.importorskip("distributed")

    def train(seed):
        os.kill(os.getpid(), signal.SIGINT)
        end = time.monotonic() + 30
        while not Path("stopped").exists() and time.monotonic() < end:
            time.sleep(0.05)
        Path("returned").touch()
        return {"accuracy": 1.0}

    here_only = {"processes": False, "n_workers": 1, "dashboard_address": "127.0.0.1:0", "timeout": PATIENCE}
    with distributed.Client(**here_only, worker_dashboard_address="127.0.0.1:0", set_as_default=False) as client:
        with pytest.raises(KeyboardInterrupt):
            replaybench.judge(train, {"only": {}}, seeds=1, dask=client, out="out")
        assert not Path("returned").exists()
        Path("stopped").touch()
        wait_until(lambda: stored("out"))


@pytest.mark.parametrize(("visible", "expected"), [(None, ["0", "1"]), ("5, GPU-b2", ["5", "GPU-b2"])])
def test_judge_starts_one_process_for_each_gpu_and_shows_it_no_other(monkeypatch, visible, expected):
    shown = []

    class Pool:
        def __init__(self, size, initializer, initargs, env):
            shown.append(env["CUDA_VISIBLE_DEVICES"])

        def submit(self, work, group):
            return Future()

    monkeypatch.setattr(loky, "ProcessPoolExecutor", Pool)
    monkeypatch.setattr(loky, "cpu_count", lambda: 64)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = JudgedRun("only", {}, function=None, spec=JudgedSpec(seed=0, threads=1))
    assert Execution(Path("out")).width([run]) == 2
    processes = LocalProcesses(4, gpus_of([run]))
    for _ in range(4):
        processes.submit([(run, None)])
    assert shown == 2 * expected
