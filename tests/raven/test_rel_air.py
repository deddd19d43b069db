import math
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from experiments.commands import succeed
from internals import comparable, resumed_after_every_step, run_for
from streams import PUZZLES
from torch import nn
from torch.nn import functional

import replaybench
from replaybench.data.dataset import TEST, TRAIN, VALIDATION
from replaybench.errors import Interrupted, ReplayBenchError
from replaybench.files import held_lock, write_atomically
from replaybench.methods.base import Method
from replaybench.parts import evaluation_copy
from replaybench.raven import air_training
from replaybench.raven.air_training import front_end_of
from replaybench.raven.networks import RelAIR
from replaybench.raven.networks.air import AIR, Scene, cropped, pasted, shrunk
from replaybench.raven.networks.front_end import SCALES, FrontEnd
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints, state_of
from replaybench.training.flops import flops_of
from replaybench.training.learner import Learner
from replaybench.training.network import Network
from replaybench.training.rehearsal import in_mid_stream

SETTINGS = PUZZLES | {"model": "rel-air", "air_steps": 1, "tasks": 2, "samples_per_task": 2, "test_per_task": 1}
SETTINGS |= {"base_epochs": 1, "replay_batch": 1}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(air_training, "cache_folder", lambda: tmp_path)


@pytest.fixture
def finds_objects(monkeypatch):
    """After so few steps of real training, an AIR finds no object, and its poses could not matter to a test."""

    def filling_every_slot(run, configuration, rows, on_step):
        air = AIR(SCALES[configuration])
        air.attend[2].bias.data[0] = 9
        return air.state_dict()

    monkeypatch.setattr(air_training, "_trained", filling_every_slot)


def ink(pixels):
    return 1 - torch.from_numpy(np.array(pixels)) / 255


def fixed_poses(model, poses):
    model.front_end = Mock(poses_in=lambda x: torch.tensor(poses).expand(len(x), 16, -1, -1))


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
    airs, x = {name: AIR(scales) for name, scales in SCALES.items()}, torch.zeros(2, 16, 40, 40)
    for name, air in airs.items():
        for weight in air.parameters():
            weight.zero_()
        air.attend[2].bias[0], air.decode[2].bias[:] = 9, -9
        if name in ("Center", "Left-Right"):  # Only these draw anything: a large black square, or a small one.
            air.decode[2].bias[:] = 9 if name == "Center" else 2
    large, small = (airs[name].canvases(airs[name](x[0, :1]))[0, -1] for name in ("Center", "Left-Right"))
    x[0, :8], x[0, 8:], x[1, :8], x[1, 8:] = large, small, small, large
    scales = FrontEnd(airs=airs).poses_in(x)[..., 0]
    torch.testing.assert_close(scales[0], torch.tensor([1.1] + [0] * 8).expand(16, -1))
    torch.testing.assert_close(scales[1], torch.tensor([2.2] * 2 + [0] * 7).expand(16, -1))


def test_the_solver_gets_each_objects_crop_and_pose_in_any_of_the_front_ends_slots():
    model, x = RelAIR((16, 20, 20)), torch.rand(1, 16, 20, 20)
    fixed_poses(model, [[1.0, 0, 0], [2, 1, -1], [0, 0, 0], [0, 0, 0]])
    is_filled, crops, poses = model.eval().objects(x)
    assert is_filled.tolist() == [[True] * 2 + [False] * 7] * 16
    torch.testing.assert_close(crops[::2], x[0])
    torch.testing.assert_close(crops[1::2], cropped(x[0], torch.tensor([[2.0, 1, -1]]), (20, 20)))
    assert poses[:2].flatten().tolist() == pytest.approx([0, 0.5, 0.5, 1 / 3.5, 0.7, 0.3])

    is_filled, shuffled, poses = model.train().objects(x)
    assert is_filled.any(0).tolist() == [True] * 4 + [False] * 5
    torch.testing.assert_close(shuffled[poses[:, 0] == 0], crops[::2])
    torch.testing.assert_close(shuffled[poses[:, 0] > 0], crops[1::2])


def test_an_empty_slot_costs_nothing_and_changes_nothing():
    model, x, flops, logits = RelAIR((16, 20, 20)).eval(), torch.rand(1, 16, 20, 20), [], []
    for empty in (0, 8):
        fixed_poses(model, [[1.5, 0, 0]] + [[0.0, 0, 0]] * empty)
        flops.append(flops_of(lambda: logits.append(model(x))))
    assert flops[0] == flops[1]
    assert torch.equal(*logits)


def test_a_batch_in_which_nothing_is_found_trains():
    model = RelAIR((16, 20, 20))
    fixed_poses(model, [[0.0, 0, 0]])
    model(torch.rand(2, 16, 20, 20)).square().sum().backward()
    assert all(value.isfinite().all() for value in (*model.buffers(), *(weight.grad for weight in model.parameters())))


@pytest.mark.parametrize("validation", [0, 0.5])
def test_training_reads_no_answer_and_no_panel_that_is_held_out(monkeypatch, validation):
    run = run_for(**SETTINGS | {"air_steps": 20, "tasks": 1}).changed(validation=validation)
    dataset, seen, loss = run.dataset, [], AIR.loss
    if validation:
        monkeypatch.setattr(dataset, "part", np.where(dataset.part == VALIDATION, TRAIN, dataset.part))
    tasks = run.tasks
    rows = np.setdiff1d(np.flatnonzero(dataset.is_training & (dataset.task == 0)), tasks[0].validation)
    assert len(rows) < 8
    allowed = shrunk(ink(dataset.x[rows]).flatten(0, 1))

    monkeypatch.setattr(dataset, "y", None)
    monkeypatch.setattr(AIR, "loss", lambda air, panels: seen.append(panels) or loss(air, panels))
    trained = front_end_of(SimpleNamespace(spec=run.spec, dataset=dataset, tasks=tasks, device=run.device)).airs[
        "Center"
    ]
    assert len(seen) == 20
    assert {panel.numpy().tobytes() for panel in torch.cat(seen)} <= {panel.numpy().tobytes() for panel in allowed}
    assert loss(trained, allowed) < 0.7 * loss(AIR([1.1]), allowed)


def test_only_the_runs_configurations_get_an_air_and_other_runs_reuse_it(monkeypatch, tmp_path):
    run = run_for(**SETTINGS)
    in_mid_stream(run)  # As for an estimate.
    assert not (tmp_path / "air").exists()
    assert set(Network(run).model.front_end.airs) == {"Center", "Out-InCenter"}

    monkeypatch.setattr(AIR, "loss", None)
    assert set(Network(run.changed(seed=3, tasks=1)).model.front_end.airs) == {"Center"}


def test_a_problems_objects_are_looked_up_whatever_the_order_of_its_candidates(monkeypatch, finds_objects):
    run = run_for(**SETTINGS)
    front_end, order = front_end_of(run), [*range(8), *range(15, 7, -1)]
    x = ink(run.dataset.x[np.concatenate([task.test for task in run.tasks])])[:, order]
    unknown = torch.cat([x[:, :15], x[:, 15:].flip(-1) / 2], 1)
    searched = front_end.search(x)
    assert len(searched.unique()) > 16
    torch.testing.assert_close(front_end.poses_in(unknown), front_end.search(unknown))

    monkeypatch.setattr(AIR, "forward", None)
    torch.testing.assert_close(front_end_of(run).poses_in(x), searched)


def test_checkpoints_and_copies_hold_no_front_end():
    learner = Learner(run_for(**SETTINGS))
    model = learner.network.model
    assert state_of(learner)["model"].keys() == RelAIR((16, 20, 20)).state_dict().keys()
    assert sum(value.numel() for value in model.state_dict().values()) < sum(map(torch.numel, AIR([1]).parameters()))
    assert evaluation_copy(model).front_end is model.front_end


class Wrapping(Method):
    def network(self, build, settings, dataset):
        return nn.Sequential(build())


@pytest.mark.parametrize("method", [None, Wrapping])
def test_a_saved_model_brings_its_front_end(tmp_path, finds_objects, method):
    settings = SETTINGS | {"base_epochs": 0, "replay_batch": 1} | ({"method": method} if method else {})
    replaybench.run(**settings, save_model=True, out=tmp_path / "out")
    run = run_for(**SETTINGS)
    front_end, pixels = front_end_of(run), np.array(run.dataset.x[:2])
    shutil.rmtree(tmp_path / "air")

    expected = RelAIR((16, 20, 20)).eval()
    (weights,) = (tmp_path / "out").glob("files/*/model.pt")
    (nn.Sequential(expected) if method else expected).load_state_dict(torch.load(weights))
    expected.front_end = front_end
    scores = replaybench.load_model(tmp_path / "out", method=method).scores(pixels)
    torch.testing.assert_close(torch.tensor(scores), expected(ink(pixels)).detach())


def test_a_run_resumes_exactly_and_is_priced_by_the_usual_number_of_objects(tmp_path, finds_objects):
    run = run_for(**SETTINGS)
    expected = execute(run, Checkpoints(), save_model=True)
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(expected)

    model, prices = RelAIR((16, 20, 20)).eval(), []
    for objects in (1, 2):  # As in Center and in Out-InCenter.
        fixed_poses(model, [[1.0, 0, 0]] * objects)
        prices.append(flops_of(lambda: model(torch.rand(1, 16, 20, 20)).sum().backward()))
    # Two base problems, then two steps of two.
    assert expected.result["cost"]["flops"] == 6 * np.mean(prices)


def test_only_raven_is_taken():
    with pytest.raises(ReplayBenchError, match="rel-air is for RAVEN"):
        run_for(model="rel-air")


def test_an_interrupted_or_damaged_front_end_is_never_used(tmp_path):
    run = run_for(**SETTINGS)
    with pytest.raises(Interrupted):
        front_end_of(run, Mock(side_effect=[None, None, Interrupted]))
    (kept,) = tmp_path.glob("air/*/*.pt")
    assert kept.name == "Center.pt"
    kept.write_bytes(b"")
    with pytest.raises(ReplayBenchError, match=r"Center\.pt is damaged"):
        Network(run)


def test_waiting_for_another_process_can_be_stopped(monkeypatch):
    monkeypatch.setattr("replaybench.files.time", Mock(sleep=Mock(side_effect=[None, TimeoutError])))
    run = run_for(**SETTINGS)
    with held_lock(air_training._path(run, "Center")), pytest.raises(Interrupted):
        front_end_of(run, Mock(side_effect=[None, Interrupted]))


def test_nothing_is_cached_from_another_dtype(tmp_path):
    run = run_for(**SETTINGS)
    try:
        torch.set_default_dtype(torch.float64)
        with pytest.raises(ReplayBenchError, match="default dtype float32"):
            front_end_of(run)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not list(tmp_path.glob("air/*/*.pt"))


def test_a_configuration_without_training_problems_is_refused(monkeypatch):
    run = run_for(**SETTINGS | {"scenario": "instance", "task_order": None})
    monkeypatch.setattr(run.dataset, "part", np.where(run.dataset.task == 6, TEST, run.dataset.part))
    with pytest.raises(ReplayBenchError, match="Out-InGrid has no training problems"):
        front_end_of(run.changed(test_per_task="all"))


def test_a_dry_run_counts_the_front_ends_steps_that_the_cache_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr("replaybench.cli.dry_run.estimated_seconds", lambda run: 1)
    settings = SETTINGS | {"air_steps": 100, "tasks": 7}
    write_atomically(air_training._path(run_for(**settings), "3x3Grid"), b"")
    options = [f"--set={name}={value}" for name, value in settings.items()]
    ran = succeed("compare", "--select", "random", *options, "--out", str(tmp_path / "out"), "--dry-run")
    assert "leaves out 1,300 steps" in ran.out  # 13 of the 22 slots, once for all seeds.
