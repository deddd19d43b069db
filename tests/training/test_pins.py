import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from internals import run_for
from training.pinned import CASES, CHECKPOINTED, FILES, arithmetic, identity, observed

from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints, read_state, write_state

PINS = json.loads((FILES / "pins.json").read_text())


def assert_pinned(case, found, resumed=False):
    pin = PINS[case]
    assert found["picks"] == pin["picks"][len(pin["picks"]) - len(found["picks"]) if resumed else 0 :]
    assert (found["flops"], found["replay"]) == (pin["flops"], pin["replay"])
    np.testing.assert_allclose(found["projections"], pin["projections"], rtol=0, atol=2e-3)
    if arithmetic() == PINS["arithmetic"] and pin["bits"]:  # A pin that was revised on another machine has none.
        assert (found["bits"], found["matrix"]) == (pin["bits"], pin["matrix"])


@pytest.mark.parametrize("case", CASES)
def test_a_run_keeps_its_id_picks_flops_and_weights(case):
    assert identity(case) == PINS[case]["identity"]
    assert_pinned(case, observed(case, Checkpoints()))


def stored_checkpoint(case, folder):
    with zipfile.ZipFile(FILES / "checkpoints.zip") as stored:
        (folder / "run.ckpt").write_bytes(stored.read(f"{case.replace(':', ' ')}.ckpt"))
    return folder / "run.ckpt"


@pytest.mark.parametrize("case", CHECKPOINTED)
def test_a_first_release_checkpoint_resumes_to_the_pin(case, tmp_path):
    done = []
    found = observed(case, Checkpoints(stored_checkpoint(case, tmp_path), on_step=lambda tasks, _: done.append(tasks)))
    assert done[0] > 2.3
    assert_pinned(case, found, resumed=True)


LOSSES = {
    "weights": lambda state: state["model"]["1.weight"].mul_(0.99),
    "buffer": lambda state: state["source"]["memory"]["samples"][0].zero_(),
    "optimiser": lambda state: state["optimizer"]["state"].clear(),
}


@pytest.mark.parametrize("lost", LOSSES)
def test_the_pins_notice_what_a_checkpoint_lost_on_any_machine(lost, tmp_path, monkeypatch):
    monkeypatch.setitem(PINS, "arithmetic", "another machine's")
    path = stored_checkpoint("replay", tmp_path)
    state = read_state(path, torch.device("cpu"))
    LOSSES[lost](state)
    write_state(path, state)
    with pytest.raises(AssertionError):
        assert_pinned("replay", observed("replay", Checkpoints(path)), resumed=True)


@pytest.mark.parametrize(
    ("case", "file", "has_steady"), [("after a base", "after-a-base", False), ("replay", "before-the-snapshots", True)]
)
def test_a_format_2_checkpoint_resumes_to_the_pin_with_its_items(tmp_path, case, file, has_steady):
    """One from late in the last task has passed snapshots that it does not hold."""
    copies, done = [shutil.copy(FILES.with_name("format2") / f"{file}.ckpt", tmp_path / name) for name in "ab"], []
    found = observed(case, Checkpoints(copies[0], on_step=lambda tasks, _: done.append(tasks)))
    assert done[0] > 2.3
    assert_pinned(case, found, resumed=True)
    resumed, whole = (execute(run_for(**CASES[case]), Checkpoints(path)).result for path in (copies[1], None))
    if not has_steady:
        del whole["items"]["steady_accuracy"], whole["metrics"]["steady_accuracy"]
    assert resumed["items"].keys() == whole["items"].keys()
    assert resumed["metrics"] == pytest.approx(whole["metrics"], abs=0.04)
