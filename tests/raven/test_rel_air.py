import io
import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from experiments.commands import succeed
from internals import comparable, resumed_after_every_step, run_for
from streams import PUZZLES
from torch import nn
from torch.nn import functional

from replaybench.data.dataset import TEST
from replaybench.errors import Interrupted, ReplayBenchError
from replaybench.files import held_lock, write_atomically
from replaybench.raven import front_end
from replaybench.raven.networks import RelAIR
from replaybench.raven.networks.air import AIR, Scene, cropped, pasted, shrunk
from replaybench.raven.networks.rel_air import FrontEnd
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.flops import flops_of, prices_of
from replaybench.training.network import Network
from replaybench.training.rehearsal import in_mid_stream

SETTINGS = PUZZLES | {"model": "rel-air", "air_steps": 1, "tasks": 2, "samples_per_task": 2, "test_per_task": 1}
SETTINGS |= {"base_epochs": 1, "replay_batch": 1}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module", autouse=True)
def priced_once():
    """Pricing this network takes longer than training it does here."""
    prices = prices_of(RelAIR((16, 20, 20)), torch.zeros(2, 16, 20, 20))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replaybench.training.network.prices_of", lambda *_: dict(prices))
        yield


def test_the_solver_has_the_published_parameters():
    assert sum(weight.numel() for weight in RelAIR((16, 80, 80)).parameters() if weight.requires_grad) == 1_948_644


def test_windows_are_those_of_the_spatial_transformer():
    images, (s, x, y) = torch.rand(1, 11, 14), (2.5, 0.7, -1.9)
    matrices = {cropped: [[1 / s, 0, -x / s], [0, 1 / s, -y / s]], pasted: [[s, 0, x], [0, s, y]]}
    for move, matrix in matrices.items():
        grid = functional.affine_grid(torch.tensor([matrix]), (1, 1, 9, 6), align_corners=False)
        expected = functional.grid_sample(images[None], grid, align_corners=False)[0]
        assert expected.count_nonzero() not in (0, expected.numel())
        torch.testing.assert_close(move(images, torch.tensor([[s, x, y]]), (9, 6)), expected)


def test_a_slot_is_filled_only_if_the_one_before_is():
    scene = Scene(torch.tensor([[0.9, 0.4, 0.99]]).logit(), None, None, None)
    assert scene.count_log_probabilities.exp()[0].tolist() == pytest.approx([0.1, 0.54, 0.0036, 0.3564], rel=1e-4)
    assert scene.counts.tolist() == [1]


@torch.no_grad()
def test_the_recurrence_is_an_lstm_of_the_panel_and_the_last_object():
    air, panels, lstm = AIR([2, 3]), torch.rand(3, 40, 40), nn.LSTMCell(1600 + 3 + 50, 256)
    air.start.normal_()
    lstm.weight_ih[:] = torch.cat([air.panel_gates.weight, air.slot_gates.weight[:, 256:]], 1)
    lstm.weight_hh[:], lstm.bias_ih[:], lstm.bias_hh[:] = air.slot_gates.weight[:, :256], air.panel_gates.bias, 0
    scene, (cell, state, last) = air(panels), air.start.expand(3, -1).split([256, 256, 53], 1)
    for slot, scale in enumerate([2, 3]):
        state, cell = lstm(torch.cat([panels.flatten(1), last], 1), (state, cell))
        torch.testing.assert_close(scene.another[:, slot], air.attend(state)[:, 0])
        torch.testing.assert_close(scene.poses[:, slot], air.attend(state)[:, 1:4] + torch.tensor([scale, 0, 0]))
        last = torch.cat([scene.poses[:, slot], scene.what[:, slot]], 1)


@torch.no_grad()
def test_the_loss_of_a_blank_panel_by_hand():
    air = AIR([2])
    for weight in air.parameters():
        weight.zero_()
    air.attend[2].bias[:] = torch.tensor([math.log(3), 0, 0, 0, -20, -20, -20])  # Present three times in four.
    # The window is a grey square of 20x20. A spread r times the prior's costs (r² - 1) / 2 - log r.
    misfit = 400 * (1 / (1 + math.e**2)) ** 2 / (2 * 0.3**2)
    divergence = 3 * (20 - 0.5) + 50 * ((math.log(2) ** 2 - 1) / 2 - math.log(math.log(2)))
    empty, filled = math.log(0.25 / (1 / 1.01)), math.log(0.75 / (0.01 / 1.01)) + misfit + divergence
    assert air.loss(torch.zeros(2, 40, 40)).item() == pytest.approx(0.25 * empty + 0.75 * filled, rel=1e-4)


@torch.no_grad()
def test_a_problem_goes_to_the_air_that_explains_its_context():
    front, x = FrontEnd(), torch.zeros(2, 16, 40, 40)
    for name, air in front.items():
        for weight in air.parameters():
            weight.zero_()
        air.attend[2].bias[0], air.decode[2].bias[:] = 9, -9
        if name in ("Center", "Left-Right"):  # Only these draw anything: a large black square, or a small one.
            air.decode[2].bias[:] = 9 if name == "Center" else 2
    large, small = (front[name].canvases(front[name](x[0, :1]))[0, -1] for name in ("Center", "Left-Right"))
    x[0, :8], x[0, 8:], x[1, :8], x[1, 8:] = large, small, small, large
    counts, poses = front(x)
    assert counts.tolist() == [[1] * 16, [2] * 16]
    assert poses[:, 15, 0, 0].tolist() == pytest.approx([1.1, 2.2])


def test_the_solver_gets_each_objects_crop_and_pose_in_any_slot():
    model, x = RelAIR((16, 20, 20)), torch.rand(1, 16, 20, 20)
    poses = torch.tensor([[1, 0, 0], [2, 1, -1], *[[3.0, 0, 0]] * 7]).expand(1, 16, 9, 3)
    model.front_end.forward = lambda _: (torch.full((1, 16), 2), poses)
    crops, scaled = model.eval().objects(x)
    torch.testing.assert_close(crops[:, 0], x[0])
    torch.testing.assert_close(crops[:, 1], cropped(x[0], poses[0, :, 1], (20, 20)))
    assert scaled[0, :2].flatten().tolist() == pytest.approx([0, 0.5, 0.5, 1 / 3.5, 0.7, 0.3])
    assert not crops[:, 2:].any()
    assert not scaled[:, 2:].any()

    shuffled, shuffled_poses = model.train().objects(x)
    order = (-shuffled_poses[..., 2]).argsort(1)
    assert len(order[:, 0].unique()) > 3
    torch.testing.assert_close(shuffled.take_along_dim(order[..., None, None], 1), crops)


def test_training_reads_only_training_panels_and_no_answer(monkeypatch):
    run, seen, loss = run_for(**SETTINGS | {"air_steps": 20}), [], AIR.loss
    monkeypatch.setattr(dataset := run.dataset, "y", None)
    monkeypatch.setattr(front_end, "SCALES", {"Center": [1.1]})
    monkeypatch.setattr(AIR, "loss", lambda air, panels: seen.append(panels) or loss(air, panels))
    front_end.load_front_end(run, {"Center": (trained := AIR([1.1]))})
    allowed = shrunk(1 - torch.from_numpy(dataset.x[dataset.is_training & (dataset.task == 0)]).flatten(0, 1) / 255)
    assert len(seen) == 20
    assert {panel.numpy().tobytes() for panel in torch.cat(seen)} <= {panel.numpy().tobytes() for panel in allowed}
    assert loss(trained, allowed) < 0.7 * loss(AIR([1.1]), allowed)


def test_runs_share_one_front_end_which_they_never_change(monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    run = run_for(**SETTINGS)
    in_mid_stream(run)  # As for an estimate.
    assert not (tmp_path / "air").exists()

    before = Network(run).model.front_end.state_dict()
    monkeypatch.setattr(front_end, "_trained", None)
    files = execute(run.changed(seed=1, weight_decay=0.1, tasks=1), Checkpoints(), save_model=True).files
    after = torch.load(io.BytesIO(files["model.pt"]))
    assert all(torch.equal(after[f"front_end.{name}"], weight) for name, weight in before.items())


def test_a_run_resumes_exactly_and_counts_its_flops(tmp_path):
    run = run_for(**SETTINGS)
    expected = execute(run, Checkpoints(), save_model=True)
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(expected)

    model, x = RelAIR((16, 20, 20)).eval(), torch.zeros(1, 16, 20, 20)
    recurrence, windows = 309 * 1024 + 256 * 200 + 200 * 7, 2 * (20 * 40 * 40 + 20 * 40 * 20)
    slot = recurrence + windows + 400 * 200 + 200 * 100 + 50 * 200 + 200 * 400
    assert flops_of(lambda: model.front_end(x)) == 2 * 16 * (7 * 1600 * 1024 + 22 * slot)
    # Two base problems, then two steps of two.
    assert expected.result["cost"]["flops"] == 6 * flops_of(lambda: model(x).sum().backward())


def test_only_raven_is_taken():
    with pytest.raises(ReplayBenchError, match="rel-air is for RAVEN"):
        run_for(model="rel-air")


def test_an_interrupted_or_damaged_front_end_is_never_used(monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    run = run_for(**SETTINGS)
    with pytest.raises(Interrupted):
        front_end.front_end_files(run, Mock(side_effect=[None, None, Interrupted]))
    (kept,) = tmp_path.glob("air/*/*.pt")
    assert kept.name == "Center.pt"
    kept.write_bytes(b"")
    with pytest.raises(ReplayBenchError, match=r"Center\.pt is damaged"):
        Network(run)


def test_waiting_for_another_process_can_be_stopped(monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("replaybench.files.time", Mock(sleep=Mock(side_effect=[None, TimeoutError])))
    run = run_for(**SETTINGS)
    with held_lock(front_end._paths(run)["Center"]), pytest.raises(Interrupted):
        front_end.front_end_files(run, Mock(side_effect=[None, Interrupted]))


def test_nothing_is_cached_from_another_dtype_or_without_a_configuration(monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    run = run_for(**SETTINGS)
    try:
        torch.set_default_dtype(torch.float64)
        with pytest.raises(ReplayBenchError, match="default dtype float32"):
            front_end.front_end_files(run)
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(run.dataset, "part", np.where(run.dataset.task == 6, TEST, run.dataset.part))
    with pytest.raises(ReplayBenchError, match="Out-InGrid has no training problems"):
        front_end.front_end_files(run)
    assert not list(tmp_path.glob("air/*/*.pt"))


def test_a_dry_run_counts_the_front_ends_steps_that_the_cache_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("REPLAYBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    settings = SETTINGS | {"air_steps": 100}
    write_atomically(front_end._paths(run_for(**settings))["3x3Grid"], b"")
    options = [f"--set={name}={value}" for name, value in settings.items()]
    ran = succeed("compare", "--select", "random", *options, "--out", str(tmp_path / "out"), "--dry-run")
    assert "leaves out 1,300 steps" in ran.out  # 13 of the 22 slots, once for all seeds.
