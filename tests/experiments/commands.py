"""Running the command, in this process or as a process of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from replaybench.cli import main
from replaybench.experiments import api, findings
from replaybench.running import worker

TINY = ("--samples-per-task", 20, "--tasks", 2, "--set", "test_per_task=50", "--device", "cpu")
TINY_SETTINGS = {"samples_per_task": 20, "tasks": 2, "test_per_task": 50, "device": "cpu"}
# Long enough to be stopped in the middle of task 2, which has 40 steps.
LONGER = ("--samples-per-task", 80, "--batch", 2, "--tasks", 2, "--set", "test_per_task=100", "--device", "cpu")
PATIENCE = 180

_GATED_SCORE = """
import os
import time
from pathlib import Path

class Gated:
    calls = 0

    def __call__(self, pool, view, rng):
        self.calls += 1
        folder = Path(__file__).parent
        if self.calls > 2:  # Every command first tries a fresh copy twice.
            with (folder / "calls").open("a") as log:
                log.write(".")
        if self.calls > 7 and (folder / "closed").exists():
            (folder / f"waiting-{os.getpid()}").touch()
            time.sleep(0.7)
        return view.losses(pool) + rng.random()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

score = Gated()
"""


class Gate:
    """A user's score that crawls from its eighth call while the gate is closed, so a test can act in mid-run."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "gated.py").write_text(_GATED_SCORE)
        self.select = f"{folder / 'gated.py'}:score"

    def close(self):
        (self.folder / "closed").touch()

    def open(self):
        (self.folder / "closed").unlink()

    def waiting(self, count):
        """The ids of the processes at the gate, once there are this many."""
        wait_until(lambda: len(list(self.folder.glob("waiting-*"))) >= count)
        return [int(path.name.partition("-")[2]) for path in self.folder.glob("waiting-*")]

    def calls(self):
        """Since the last time of asking."""
        log = self.folder / "calls"
        count = len(log.read_text())
        log.write_text("")
        return count


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return SimpleNamespace(code=ended.value.code or 0, out=out.getvalue(), err=err.getvalue())


def succeed(*arguments):
    ran = command(*arguments)
    assert ran.code == 0, ran.err
    return ran


def meanwhile(action, *arguments):
    """Runs the command here, where signals arrive, and the action beside it."""
    with ThreadPoolExecutor(1) as thread:
        acted = thread.submit(action)
        ran = command(*arguments)
        acted.result()
    return ran


@contextlib.contextmanager
def process(*arguments, **environment):
    """Python in a process group of its own, as a shell would start it."""
    started = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        start_new_session=True,
    )
    try:
        yield started
    finally:
        for member in group_of(started):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        started.communicate()


def group_of(started):
    """The living processes that it started, even after it has gone, and itself."""
    members = []
    for candidate in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(candidate.pid) == started.pid and candidate.status() != psutil.STATUS_ZOMBIE:
                members.append(candidate)
    return members


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.05)
    return value


def stored(out):
    return {path.stem: json.loads(path.read_text()) for path in sorted(Path(out, "runs").glob("*.json"))}


def numbers(out):
    """Everything in the results but their times, and any saved weights."""
    results = stored(out)
    assert results
    for result in results.values():
        result["cost"] = {name: value for name, value in result["cost"].items() if not name.endswith("_s")}
        result["files"] = {name: Path(out, path).read_bytes() for name, path in result["files"].items()}
    return results


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def trained(monkeypatch):
    """The ids of the runs that this process trains."""
    ids, execute = [], worker.output_of

    def recorded(run, *arguments):
        ids.append(run.id)
        return execute(run, *arguments)

    monkeypatch.setattr(worker, "output_of", recorded)
    return ids


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than these runs do."""
    for module in (findings, api):
        monkeypatch.setattr(module, "report_on", lambda plan, out: out / "report.html")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
