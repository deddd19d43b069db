import math
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from experiments.commands import TINY, TINY_SETTINGS, stored, succeed

import replaybench
from replaybench.experiments.designer import Designer
from replaybench.running.execution import Execution
from replaybench.running.runner import Runner

pytestmark = pytest.mark.usefixtures("no_report", "here")
Y = np.arange(400) % 4
X = (np.random.default_rng(0).normal(size=(400, 4)) + 6 * np.eye(4)[Y]).astype(np.float32)


def test_run_gives_what_the_command_stores_and_keeps_nothing(here):
    result = replaybench.run(select="mir", **TINY_SETTINGS)
    assert not list(here.iterdir())
    succeed("run", *TINY, "--select", "mir", "--out", "out")
    assert stored("out")[result["id"]] | {"cost": None} == result | {"cost": None}


def test_a_call_leaves_the_callers_process_as_it_was():
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), signal.getsignal(signal.SIGINT), torch.is_grad_enabled()

    with torch.no_grad():
        before = state()
        replaybench.run(data=(X, Y), threads=2)
        assert state() == before


def test_compare_on_arrays_loads_into_pandas():
    calls = {"method": ["replay", "finetune"], "data": (X, Y), "seeds": [2, 4], "jobs": 1, "out": "out"}
    frame = pd.DataFrame(replaybench.compare(["mir", (lambda pool, view, rng: view.losses(pool), "easy")], **calls))
    assert list(frame["select"].fillna("")[::2]) == ["random", "mir", "<lambda>:easy", ""]
    assert list(frame.seed) == [2, 4] * 4
    accuracy = frame.groupby("method").accuracy.mean()
    assert accuracy["replay"] > 0.9 and accuracy["replay"] > accuracy["finetune"]
    loaded = pd.DataFrame(replaybench.load_results("out"))
    assert loaded.set_index("id").accuracy.to_dict() == frame.set_index("id").accuracy.to_dict()


def test_study_takes_arrays(here):
    (here / "study.toml").write_text("seeds = 1\n[grid]\nlr = [0.1, 0.05]")
    frame = pd.DataFrame(replaybench.study(here / "study.toml", data=(X, Y), jobs=1, out="out"))
    assert list(frame.lr) == [0.1, 0.05]
    assert '"title": "data from Python"' in (here / "out" / "plan.json").read_text()


def test_run_raises_the_users_own_error():
    with pytest.raises(ZeroDivisionError):
        replaybench.run(select=lambda pool, view, rng: 1 / 0, **TINY_SETTINGS)


def test_a_diverged_run_is_marked_and_warned_of(caplog):
    [record] = replaybench.compare("random", seeds=1, lr=1e30, jobs=1, **TINY_SETTINGS)
    assert record["status"] == "diverged" and "accuracy" not in record
    assert "diverged" in caplog.text and record["id"] in caplog.text


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"memroy": 5}, "did you mean 'memory'"),
        ({"save_model": True}, "needs out="),
        ({"jobs": True}, "jobs should be"),
        ({"shard": 2}, "should be i/n"),
        ({"dask": 8786}, "should be an address"),
        ({"seeds": [1, 2], "seed": 3}, "not both"),
        ({"select": []}, "select should be a list"),
        ({"select": (lambda pool, view, rng: 0, "esay")}, "did you mean 'easy'"),
        ({"select": lambda pool: 0}, "three arguments"),
    ],
)
def test_bad_arguments_are_refused(keywords, cause, trained):
    with pytest.raises(replaybench.ReplayBenchError, match=cause):
        replaybench.compare(**{"select": "mir", **TINY_SETTINGS} | keywords)
    assert not trained


def test_a_runner_past_its_deadline_returns_what_had_finished(here):
    run = Designer().run_for(TINY_SETTINGS)
    with Runner(Execution(here, jobs=1)) as runner:
        runner.train([run])
        runner.deadline = time.monotonic()
        late = runner.train([run, run.with_seed(1)])
        runner.deadline = math.inf
        assert len(runner.train([run, run.with_seed(1)]).results) == 2
    assert list(late.results) == [run.id] and not late.failures


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "studies.md").read_text()
    [study] = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    Path("study.toml").write_text(study)
    assert "to do" in succeed("study", "study.toml", "--quick", "--dry-run").out
    example, _ = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, names := {"__name__": "example"})
    assert len(names["frame"]) == 6
