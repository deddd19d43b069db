"""Momentum knowledge distillation, and the hyperparameters of a built-in method."""

import copy
import math

import pytest
import torch
from internals import comparable, resumed_after_every_step, run_for
from streams import COLOUR, GREY, PUZZLES, REGRESSION, noisy_net, result_of
from torch import nn
from torch.nn.functional import cross_entropy

import replaybench
from replaybench import ReplayBenchError
from replaybench.methods.mkd import MomentumDistillation, divergence
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.rehearsal import in_mid_stream
from replaybench.training.step import step


def normed_net(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, classes))


def test_the_divergence_by_hand():
    taught, logits = torch.tensor([[4 * math.log(3), 0], [1, 2]]), torch.tensor([[0.0, 0], [1, 2]])
    expected = 16 * (0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)) / 2
    assert divergence(taught, logits, temperature=4).item() == pytest.approx(expected)


@pytest.mark.parametrize("crop", [0, 2])
def test_the_teacher_sees_only_the_augmented_batch_and_then_follows_the_student(crop):
    learner, schedule = in_mid_stream(run_for(method="mkd", model=normed_net, crop=crop, lr=0.1), first_steps=2)
    method, model, seen = learner.parts.method, learner.network.model, []
    student, teacher, learn = copy.deepcopy(model), copy.deepcopy(method.teacher), learner.source.learn
    learner.source.learn = lambda plan, new, old: seen.extend([new, *old]) or learn(plan, new, old)
    learner.network.loss_total.zero_()
    step(learner, schedule, schedule.rows[:10])

    augmented, y = (torch.cat([getattr(batch, name) for batch in seen]) for name in "xy")
    plain = torch.cat([learner.network.inputs.x(batch.rows) for batch in seen])
    taught = teacher.train()(augmented)
    distilled = sum(divergence(taught, student(x), 4) for x in (augmented, plain))
    assert len(y) == 10 + 30 and distilled > 0.01
    expected = cross_entropy(student(augmented), y) + 2.75 * distilled
    assert learner.network.loss_total.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(method.teacher[4].weight, 0.99 * teacher[4].weight + 0.01 * model[4].weight)


def test_it_predicts_with_the_mean_weights_and_the_students_statistics():
    method, student = MomentumDistillation(), nn.BatchNorm1d(1, eps=1e-12).eval()
    method.teacher = copy.deepcopy(student)
    student.running_mean.fill_(1)
    method.teacher.running_mean.fill_(100)
    nn.init.constant_(method.teacher.weight, 5)
    assert method.predict(student, torch.tensor([[3.0]])).item() == pytest.approx((3 - 1) * (1 + 5) / 2)


@pytest.mark.parametrize(("crop", "views"), [(0, 1), (1, 2)])
def test_the_teacher_and_the_second_view_count_as_flops_and_bytes(crop, views):
    forward, weights = 2 * (64 * 400 + 400 * 400 + 400 * 6), 4 * (65 * 400 + 401 * 400 + 401 * 6)
    cost = result_of(method="mkd", memory=10, crop=crop)["cost"]
    assert cost["flops"] == (90 + 80) * (views * (3 * forward - 2 * 64 * 400) + forward)
    assert cost["stored_bytes"] == weights + 10 * (64 + 8)


def test_it_needs_no_task_boundaries_and_resumes_exactly(tmp_path):
    settings = {"scenario": "blurry", "loss": "der++", "select": "mir", "memory": 12, "batch": 20, "eval_every": 1}
    run = run_for(method="mkd", model=noisy_net, crop=1, **settings)
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(execute(run, Checkpoints(), True))


def test_its_name_gives_its_authors_settings_unless_the_problem_has_an_optimiser():
    expected = {"optimizer": "adam", "lr": 0.0005, "replay_batch": 64, "distort": True, "exclude_current": False}
    assert expected.items() <= run_for(method="mkd", data=COLOUR).settings.items()
    assert run_for(method="mkd", optimizer="sgd").spec.lr == 0.1
    assert run_for(method="mkd", **PUZZLES).spec.lr == run_for(**PUZZLES).spec.lr


def test_a_built_in_methods_keywords_are_settings_and_part_of_the_id():
    default, same, other = (run_for(method="mkd", **more) for more in ({}, {"temperature": 4}, {"temperature": "2"}))
    assert default.id == same.id != other.id != run_for(method="mkd", teacher_rate=0.1).id != default.id
    assert (default.settings["temperature"], other.settings["temperature"]) == (4, 2)
    assert other.new_parts().method.temperature == 2
    bases = [run_for(base_epochs=1, **more) for more in ({"method": "mkd", "optimizer": "sgd"}, {})]
    assert bases[0].first_task_key() == bases[1].first_task_key()


def test_a_study_file_reaches_those_keywords(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'seeds = 1\n[settings]\nmethod = "mkd"\nsamples_per_task = 10\ntest_per_task = 10\ntasks = 2\n'
        "[grid]\nteacher_rate = [0.1, 0.5]\n"
    )
    results = replaybench.study(tmp_path / "mine.toml", out=tmp_path / "out", jobs=1)
    assert sorted(result["teacher_rate"] for result in results) == [0.1, 0.5]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"teacher_rate": 2}, "teacher_rate should be above 0 and at most 1"),
        ({"teacher_rat": 0.1}, "did you mean 'teacher_rate'"),
        ({"temperature": 0}, "temperature should be greater than 0"),
        ({"data": REGRESSION, "target": "regression"}, "needs classes"),
        ({"loss": "scr", "crop": 1}, "trains no classifier"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, reason):
    with pytest.raises(ReplayBenchError, match=reason):
        result_of(**{"method": "mkd", "data": GREY} | settings)
