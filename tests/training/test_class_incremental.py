"""iCaRL, BiC and weight aligning, by worked values. test_resume has a plain case of each."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from internals import comparable, learner_for, resumed_after_every_step, run_for, trained
from streams import COLOUR, GREY, PUZZLES, REGRESSION, noisy_net, result_of, saved
from torch import nn
from torch.nn.functional import cross_entropy

from replaybench import Method, ReplayBenchError
from replaybench.methods.base import Batch
from replaybench.methods.bic import BiasCorrection, corrected, fitted
from replaybench.methods.icarl import ICaRL
from replaybench.methods.wa import WeightAligning
from replaybench.models.classifiers import CosineHead
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints

ALL_THREE = ["icarl", "bic", "wa"]
SHUFFLED = {"class_order": "4,1,5,0,2,3"}
LOG_3 = math.log(3)


def loss_of(method, logits, taught, label):
    """The loss of one sample among five classes: 3 and 0 are old, 2 is new, and 1 and 4 are yet to come."""
    method.old, method.new, method.teacher = [3, 0], [2], lambda x: torch.tensor([taught])
    y = torch.tensor([label])
    batch = Batch(torch.zeros(1, 1), y, y, logits=torch.tensor([logits], requires_grad=True))
    return method.gradients(SimpleNamespace(new=batch, forward=lambda batch: None)).item()


@pytest.mark.parametrize(("label", "new_output"), [(2, 3 / 4), (0, 1 / 4)])
def test_icarls_loss_takes_old_classes_from_the_teacher_even_for_an_exemplar(label, new_output):
    # The sigmoids of classes 0, 2 and 3 are 3/4, 3/4 and 1/2. The teacher wants 1/4 for class 0 and 3/4 for class 3.
    loss = loss_of(ICaRL(), [LOG_3, 9, LOG_3, 0, 9], [-LOG_3, 5, 5, LOG_3, 5], label)
    of_class_0 = math.log(3 / 4) / 4 + 3 * math.log(1 / 4) / 4
    assert loss == pytest.approx(-(of_class_0 + math.log(1 / 2) + math.log(new_output)) / 3)


@pytest.mark.parametrize("kind", [BiasCorrection, WeightAligning])
def test_the_loss_of_bic_and_aligning_gives_the_teacher_the_old_classes_share(kind):
    # Among the classes seen the odds are 9 : 10 : 1. At temperature 2 the old ones' are 3 : 1, and the teacher's 1 : 3.
    loss = loss_of(kind(), [2 * LOG_3, 9, math.log(10), 0, 9], [0, 5, 5, 2 * LOG_3, 5], label=2)
    mismatch = -(math.log(3 / 4) / 4 + 3 * math.log(1 / 4) / 4)
    assert loss == pytest.approx(math.log(2) / 3 + 2 * mismatch / 3)


def test_bics_teacher_is_corrected_and_its_student_only_between_tasks():
    method, x = BiasCorrection(), torch.tensor([[1.0, 2, 3, 4]])
    method.old, method.teacher = [3, 0], nn.Identity()
    method.correction = {"classes": [0], "scale": 0.5, "shift": -1.0}
    assert method.predict(nn.Identity(), x).tolist() == [[-0.5, -math.inf, -math.inf, 4]]
    method.new = [2]
    assert method.predict(nn.Identity(), x).tolist() == [[1, -math.inf, 3, 4]]
    assert method.teachers_logits(x).tolist() == [[-0.5, 2, 3, 4]]


def test_bic_undoes_a_known_bias_and_leaves_out_the_classes_to_come():
    # At the new class's logit 1, one item in four is of it, and at 5, three in four: (z - 3) log(3) / 2 fits.
    logits = torch.tensor([[z, 9, 0] for z in [1.0] * 4 + [5.0] * 4])
    y = torch.tensor([0, 2, 2, 2, 0, 0, 0, 2])
    found = fitted(logits, y, seen=[2, 0], new=[0], shift_penalty=0)
    assert (found["scale"], found["shift"]) == pytest.approx((LOG_3 / 2, -1.5 * LOG_3), abs=0.01)

    found = fitted(logits, y, seen=[2, 0], new=[0], shift_penalty=0.05)
    pair = torch.tensor([found["scale"], found["shift"]], requires_grad=True)
    (cross_entropy(corrected(logits, [0], *pair)[:, [0, 2]], y // 2) + 0.05 * pair[1] ** 2).backward()
    assert pair.grad.abs().max() < 1e-3 and -1.5 * LOG_3 < found["shift"] < 0


def in_second_task(**settings):
    learner = learner_for(**SHUFFLED, **settings)
    learner.end_task(learner.begin_task())
    learner.progress.task = 1
    return learner, learner.begin_task()


@pytest.mark.parametrize(("memory", "share", "each"), [(30, 0.2, 3), (8, 0.1, 1), ("unbounded", 0.5, 7)])
def test_bic_trains_on_the_task_and_the_buffer_but_for_an_equal_share_of_each_class(memory, share, each):
    learner, schedule = in_second_task(method="bic", memory=memory, held_out_share=share)
    held_out, labels = learner.progress.held_out, learner.network.dataset.y
    assert np.bincount(labels[held_out], minlength=6).tolist() == [each, each, 0, 0, each, each]
    rows = np.concatenate(schedule.batches(learner.network, 0))
    assert sorted([*rows, *held_out]) == sorted([*learner.network.tasks[1].train, *learner.source.stored_rows()])
    assert len(set(labels[rows[:10]])) > 2


@pytest.mark.parametrize("keep", ["herding", "reservoir"])
def test_a_task_is_stored_once_at_its_end(keep):
    learner = trained(method="bic", keep=keep, epochs=2)
    assert sorted(learner.source.stored_rows()) == list(range(90))


def test_aligning_scales_only_the_new_classes_rows():
    learner, schedule = in_second_task(method="wa")
    head = learner.network.model.head
    with torch.no_grad():
        head.weight.zero_()[:, :2] = torch.tensor([[6.0, 8], [0, 2], [7, 0], [0, 9], [4, 0], [0, 2]])
    bias = head.bias.clone()
    learner.end_task(schedule)  # The old rows 4 and 1 have a mean length of 3, and the new rows 5 and 0 of 6.
    assert head.weight[:, :2].tolist() == [[3, 4], [0, 2], [7, 0], [0, 9], [4, 0], [0, 1]]
    assert torch.equal(head.bias, bias) and torch.equal(learner.parts.method.teacher.head.weight, head.weight)


@pytest.mark.parametrize(("more", "length"), [({"may_lengthen": False}, 1), ({}, 2)])
def test_aligning_also_lengthens_the_new_rows_unless_that_is_turned_off(more, length):
    learner, schedule = in_second_task(method="wa", **more)
    weight = learner.network.model.head.weight
    with torch.no_grad():
        weight.zero_()[:, 0] = torch.tensor([1.0, 2, 7, 7, 2, 1])
    learner.end_task(schedule)
    assert weight[:, 0].tolist() == [length, 2, 7, 7, 2, length]


@pytest.mark.parametrize("method", ["bic", "wa"])
def test_tasks_that_the_model_knew_already_are_not_corrected(method):
    learner, schedule = in_second_task(method=method, model=noisy_net, pretrained_tasks=2)
    x = learner.network.inputs.x(np.arange(4))
    before = copy.deepcopy(learner.network.model).eval()(x)
    learner.end_task(schedule)
    assert torch.equal(learner.parts.method.teachers_logits(x), before)


@pytest.mark.parametrize(
    ("method", "trained_on", "other_passes"),
    [
        ("icarl", 30 + 50 + 50, 100 + 2),  # The teacher's, and a look at the model's outputs.
        ("wa", 30 + 50 + 50, 100 + 3 * 2),  # The teacher's, and a search for the last layer after each task.
        ("bic", 30 + 46 + 44, 90 + 4 + 6),  # The teacher's, and those of the held-out items.
    ],
)
def test_the_teacher_and_each_phase_count_as_flops_and_bytes(method, trained_on, other_passes):
    forward, weights = 2 * (64 * 400 + 400 * 400 + 400 * 6), 4 * (65 * 400 + 401 * 400 + 401 * 6)
    training = 3 * forward - 2 * 64 * 400
    cost = result_of(method=method, memory=20, epochs=1)["cost"]
    assert cost["select_flops"] == 90 * forward  # Herding sees each sample once.
    assert cost["flops"] == trained_on * training + (other_passes + 90) * forward
    assert cost["stored_bytes"] == weights + 20 * (64 + 8)


@pytest.mark.parametrize("method", ALL_THREE)
def test_classes_are_learned_in_any_order_and_tasks_may_come_from_the_data(method):
    x, y = GREY["train"]
    by_column = {"data": (x, y, np.array([1, 0, 2, 2, 0, 1])[y])}
    for settings in (SHUFFLED | {"tasks": "3,1,2"}, by_column | {"test_mask": "task"}):
        assert min(result_of(method=method, epochs=6, **settings)["accuracy_matrix"][-1]) > 0.6


@pytest.mark.parametrize("method", ALL_THREE)
def test_a_run_after_a_base_resumes_exactly_with_its_curve(method, tmp_path):
    settings = {"model": noisy_net, "base_epochs": 1, "epochs": 1, "batch": 20, "memory": 12, "momentum": 0.5}
    run = run_for(method=method, eval_every=1, crop=1, **settings, **SHUFFLED)
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(execute(run, Checkpoints(), True))


class TwoOutputs(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.body, self.head, self.other = nn.Linear(64, 8), nn.Linear(8, classes), nn.Linear(8, classes)

    def forward(self, x):
        features = self.body(x.flatten(1))
        return self.head(features), self.other(features)


@pytest.mark.parametrize("method", [*ALL_THREE, "mkd", "distillation"])
def test_a_teacher_may_have_several_outputs(method):
    assert result_of(method=method, model=TwoOutputs, epochs=1)["status"] == "finished"


def ending_in(*layers):
    return lambda shape, classes: nn.Sequential(nn.Flatten(), nn.Linear(64, 6), *copy.deepcopy(layers))


def cosine(shape, classes):
    return nn.Sequential(nn.Flatten(), CosineHead(64, classes))


def normalised(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(64, classes)))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *(({"method": method, "scenario": "instance"}, "task 2 of this instance scenario") for method in ALL_THREE),
        ({"method": "icarl", "scenario": "factors"}, "repeats a class"),
        ({"method": "wa", "scenario": "blurry"}, "needs to know where tasks end"),
        ({"method": "icarl", "data": REGRESSION, "target": "regression"}, "needs classes"),
        (PUZZLES | {"method": "bic"}, "needs classes"),
        ({"method": "bic", "memory": 7}, "needs a memory of 8 or more"),
        ({"method": "bic", "samples_per_task": 1, "batch": 1}, "nothing to hold out in task 2"),
        ({"method": "bic", "held_out_share": 0}, "held_out_share should be above 0"),
        ({"method": "bic", "reestimate_norm": True}, "trained batch-norm statistics"),
        ({"method": "icarl", "memory": 5}, "needs a memory of 6 or more"),
        ({"method": "icarl", "predict": "logits"}, "which has predict=ncm"),
        ({"method": "icarl", "replay_batch": 5}, "replay_batch has no effect"),
        ({"method": "icarl", "order": "given"}, "shuffles all its data"),
        ({"method": "icarl", "model": ending_in(nn.LogSoftmax(1))}, "ends in a softmax"),
        ({"method": "wa", "average": 0.1}, "not the averaged ones"),
        ({"method": "wa", "head": "cosine"}, "which head=cosine ignores"),
        ({"method": "wa", "model": ending_in(nn.BatchNorm1d(6))}, "one plain nn.Linear"),
        ({"method": "wa", "model": normalised}, "one plain nn.Linear"),
        ({"method": "wa", "model": cosine}, "one plain nn.Linear"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(settings, reason):
    with pytest.raises(ReplayBenchError, match=reason):
        result_of(**settings)


def test_their_names_give_their_authors_settings():
    expected = {"keep": "herding", "predict": "ncm", "weight_decay": 1e-5}
    assert expected.items() <= run_for(method="icarl", data=COLOUR).settings.items()
    assert run_for(method="icarl").settings["weight_decay"] == 0
    expected = {"keep": "herding", "temperature": 2, "held_out_share": 0.1, "shift_penalty": 0.05}
    assert expected.items() <= run_for(method="bic").settings.items()


class HoldsOut(Method):
    schedule = "mixed"

    def begin_task(self, task):
        task.hold_out(next(task.batches(10)).rows)

    def end_task(self, task):
        assert torch.equal(next(task.held_out(99)).y.sort()[0], next(task.batches(10)).y.sort()[0])


def test_a_users_method_may_mix_the_buffer_in_and_hold_rows_out():
    price = saved(method="finetune").flops / 90
    assert saved(method=HoldsOut, memory=20, epochs=1).flops == (20 + 40 + 40) * price
    with pytest.raises(ReplayBenchError, match="not with replay drawn in each step"):
        result_of(method=type("Streams", (HoldsOut,), {"schedule": "stream"}))
