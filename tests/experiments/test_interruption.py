"""Real processes, killed or signalled in mid-run."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest
from experiments.commands import (
    LONGER,
    PATIENCE,
    TINY,
    command,
    group_of,
    meanwhile,
    numbers,
    process,
    stored,
    succeed,
    wait_until,
)
from loky.backend.queues import Queue

pytestmark = pytest.mark.usefixtures("no_report", "here")


def uninterrupted(gate, arguments):
    succeed(*arguments, "--out", "whole")
    return numbers("whole"), gate.calls()


def assert_stopped_cleanly(started, number):
    _, err = started.communicate(timeout=PATIENCE)
    assert started.returncode == 128 + number
    assert err.splitlines()[-1].startswith("error: interrupted; repeat the command")
    assert "Traceback" not in err and "Warning" not in err
    wait_until(lambda: not group_of(started))


def kill(gate, run):
    with process("-m", "replaybench", *run, "--checkpoint-every", 0) as started:
        gate.waiting(1)
        started.kill()


def terminate(gate, run):
    assert meanwhile(lambda: gate.waiting(1) and os.kill(os.getpid(), signal.SIGTERM), *run).code == 143


@pytest.mark.parametrize("stop", [kill, terminate])
def test_a_stopped_run_carries_on_to_the_same_weights(gate, here, stop):
    run = ("run", *LONGER, "--select", gate.select, "--save-model")
    expected, every_call = uninterrupted(gate, run)
    gate.close()
    stop(gate, (*run, "--out", "out"))
    assert not stored("out")
    gate.open()
    gate.calls()
    succeed(*run, "--out", "out")
    assert 0 < gate.calls() <= every_call - 5
    assert numbers("out") == expected
    assert not list((here / "out" / "checkpoints").glob("*.ckpt*"))


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGKILL), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["kill", "term", "ctrl-c"],
)
def test_a_stopped_comparison_leaves_no_worker_and_loses_no_step(gate, send, number):
    compare = ("compare", *LONGER, "--select", gate.select, "--seeds", 2)
    expected, every_call = uninterrupted(gate, (*compare, "--jobs", 1))
    gate.close()
    with process("-m", "replaybench", *compare, "--jobs", 2, "--out", "out") as started:
        assert started.pid not in gate.waiting(2)
        send(started.pid, number)
        if number != signal.SIGKILL:
            assert_stopped_cleanly(started, number)
        wait_until(lambda: not group_of(started))
    assert [run_id[:12] for run_id in stored("out")] == ["random-seed0", "random-seed1"]
    gate.open()
    succeed(*compare, "--jobs", 1, "--out", "out")
    assert gate.calls() == every_call
    assert numbers("out") == expected


def test_ctrl_c_while_workers_start_prints_no_traceback():
    def a_worker_is_starting():
        with suppress(psutil.Error):  # Short-lived children come and go.
            children = psutil.Process(started.pid).children()
            return any("popen_loky" in " ".join(c.cmdline()) and c.memory_info().rss > 10e6 for c in children)

    with process("-m", "replaybench", "compare", *TINY, "--jobs", 2) as started:
        wait_until(a_worker_is_starting)
        os.killpg(started.pid, signal.SIGINT)
        assert_stopped_cleanly(started, signal.SIGINT)


def test_no_thread_that_holds_a_semaphore_outlives_the_workers(monkeypatch):
    feed, feeders = Queue._feed, []

    def lingering(*arguments):
        feeders.append(threading.current_thread())
        feed(*arguments)
        time.sleep(0.5)

    monkeypatch.setattr(Queue, "_feed", staticmethod(lingering))
    succeed("compare", *TINY, "--select", "random", "--seeds", 2, "--jobs", 2)
    assert [feeder.is_alive() for feeder in feeders] == [False, False]


def test_a_worker_that_dies_or_is_stopped_takes_no_other_run_with_it(here):
    (here / "rules.py").write_text(
        "import os, signal\n"
        "def dies(pool, view, rng):\n"
        "    os.kill(os.getpid(), signal.SIGKILL)\n"
        "def stops_once(pool, view, rng):\n"
        "    if not os.path.exists('stopped'):\n"
        "        open('stopped', 'w').close()\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return view.losses(pool)\n"
    )
    select = "rules.py:dies,rules.py:stops_once,mir,margin"
    ran = command("compare", *TINY, "--select", select, "--seeds", 1, "--jobs", 2, "--out", "out")
    assert ran.code == 1
    assert ran.err.splitlines()[-1].startswith("error: 1 run failed: its worker process died")
    assert "[dies-seed0-" in ran.err
    assert [run_id.split("-seed")[0] for run_id in stored("out")] == ["margin-hard", "mir", "random", "stops-once"]


def test_two_processes_share_a_folder_and_the_work(gate):
    compare = ("compare", *LONGER, "--select", gate.select, "--seeds", 2, "--jobs", 1)
    expected, every_call = uninterrupted(gate, compare)
    gate.close()
    script = "import sys, replaybench.cli as c, replaybench.experiments.findings as e; e.report_on = print; c.main()"
    with (
        process("-c", script, *compare, "--out", "out") as first,
        process("-c", script, *compare, "--out", "out") as second,
    ):
        assert sorted(gate.waiting(2)) == sorted([first.pid, second.pid])
        gate.open()
        tables = [started.communicate(timeout=PATIENCE)[0].partition("Plan")[0] for started in (first, second)]
    assert first.returncode == second.returncode == 0
    assert tables[0] == tables[1] and "gated.py:score" in tables[0]
    assert gate.calls() == every_call
    assert numbers("out") == expected
