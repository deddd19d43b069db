"""Users' scores, storage rules, losses and methods are run as the built-in ones are."""

import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from streams import GREY, PUZZLES, noisy_net, recorded, result_of, saved
from torch.nn.functional import cross_entropy, mse_loss

import replaybench
from replaybench import Loss, Method, ReplayBenchError, ReplayBuffer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
USERS = {
    "select": f"{EXAMPLES}/own_score.py:rising",
    "keep": f"{EXAMPLES}/own_storage.py:rule",
    "loss": f"{EXAMPLES}/own_loss.py:distil",
    "method": f"{EXAMPLES}/own_method.py:agem",
}
SMALL = {"model": noisy_net, "memory": 20, "replay_batch": 4, "candidates": 12}
FORWARD = 2 * (64 * 400 + 400 * 400 + 400 * 6)


def same_training(first, second):
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
    assert first.flops == second.flops


def test_all_four_go_to_workers_together(tmp_path):
    settings = {"data": GREY, "device": "cpu", "memory": 20, **USERS, "select": [USERS["select"]]}
    records = replaybench.compare(seeds=1, jobs=2, **settings)
    here = result_of(**settings | {"select": USERS["select"]})
    assert [record["id"] for record in records][1:] == [here["id"]]
    assert (records[1]["accuracy"], records[1]["flops"]) == (here["metrics"]["accuracy"], here["cost"]["flops"])


def test_a_parts_code_and_arguments_name_the_run_but_its_folder_does_not(tmp_path):
    def id_with(name, old="", new=""):
        (tmp_path / name).write_text((EXAMPLES / "own_loss.py").read_text().replace(old, new))
        return result_of(loss=f"{tmp_path / name}:distil", samples_per_task=2)["id"]

    original = result_of(loss=USERS["loss"], samples_per_task=2)["id"]
    assert original == id_with("a.py") != id_with("b.py", "weight=1.0", "weight=2.0")


def test_users_parts_are_paired_with_the_built_in_ones():
    plain, with_a_loss = recorded(**SMALL), recorded(**SMALL, loss=USERS["loss"])
    assert (plain.steps, plain.stored) == (with_a_loss.steps, with_a_loss.stored)
    with_both = result_of(**SMALL, method=USERS["method"], loss=USERS["loss"])
    assert with_both["replay"] == plain.result["replay"] == result_of(**SMALL)["replay"]


@pytest.mark.parametrize("settings", [{}, SMALL | {"select": "mir"}, {"model": "resnet18", "samples_per_task": 10}])
def test_the_agem_example_gives_the_built_ins_numbers(settings):
    same_training(saved(method="agem", **settings), saved(method=USERS["method"], **settings))


class UsersDer(Loss):
    draws = 2

    def store(self, batch):
        return {"logits": batch.logits}

    def old(self, step, first, second):
        return 0.1 * mse_loss(first.logits, first.stored["logits"]) + 0.5 * cross_entropy(second.logits, second.y)


@pytest.mark.parametrize("settings", [SMALL | {"base_epochs": 1}, PUZZLES | {"samples_per_task": 3, "base_epochs": 1}])
def test_a_user_can_write_der(settings):
    same_training(saved(loss="der++", **settings), saved(loss=UsersDer, **settings))


def test_a_function_can_be_a_loss_or_a_method():
    def summed(step):
        return step.new_loss() + step.old_loss()

    def descend(step):
        (loss := step.loss()).backward()
        return loss

    plain = saved(**SMALL)
    same_training(plain, saved(**SMALL, loss=summed))
    same_training(plain, saved(**SMALL, method=descend))


def test_a_column_returns_with_its_own_item():
    class Tagged(Loss):
        def store(self, batch):
            return {"sum": batch.x.flatten(1).sum(1)}

        def old(self, step, batch):
            assert torch.equal(batch.stored["sum"], batch.x.flatten(1).sum(1))
            return super().old(step, batch)

    for keep in ("reservoir", "ring", "herding", USERS["keep"]):
        assert sum(result_of(loss=Tagged, memory=4, replay_batch=4, keep=keep)["replay"]["by_class"]) > 0


class Watchful(Method):
    """Has a teacher, and prints each task's start and end."""

    teacher = None

    def begin_task(self, task):
        print("begin", task.number)

    def end_task(self, task):
        print("end", task.number, task.is_last, sum(map(len, task.batches(7))))
        self.teacher = copy.deepcopy(self.model)

    def gradients(self, step):
        if self.teacher:
            with torch.no_grad():
                self.teacher(step.new.x)
        return super().gradients(step)


def test_a_method_is_told_of_tasks_and_pays_for_its_teacher(capsys):
    """A run is preceded by a trial, which ends within the second task."""
    expected = [line for n in range(3) for line in (f"begin {n}", f"end {n} {n == 2} 30")]
    assert result_of(method=Watchful)["cost"]["flops"] == result_of()["cost"]["flops"] + 60 * FORWARD
    assert capsys.readouterr().out.splitlines() == expected[:3] + expected
    result_of(method=Watchful, base_epochs=1)
    assert capsys.readouterr().out.splitlines() == expected[1:3] + expected[1:]


def test_the_compute_matched_control_prices_a_users_loss():
    class Twice(Loss):
        def old(self, step, batch):
            return self.target.loss(batch.logits + self.model(batch.x), batch.y)

    settings = {"data": "mnist-5k", "samples_per_task": 100, "tasks": 3, "select": "mir", "loss": Twice}
    flops = [result_of(**settings, control=control)["cost"]["flops"] for control in (None, "compute-matched")]
    assert flops[1] == pytest.approx(flops[0], rel=0.025)


def test_the_highest_of_the_stored_and_the_new_stay():
    seen = []

    def largest(pool, view, rng):
        order = rng.permutation(len(pool))
        assert torch.equal(pool[order].samples["value"], pool.samples["value"][order])
        seen.append(len(pool))
        return pool.samples["value"]

    buffer, values = ReplayBuffer(7, keep=largest), torch.randperm(40, generator=torch.Generator().manual_seed(0))
    for count, part in enumerate(values.split(5), start=1):
        buffer.add({"value": part})
        assert sorted(buffer.samples()["value"].tolist()) == sorted(values[: 5 * count].tolist())[-7:]
    assert seen == [5, 10] + [12] * 6
    level = ReplayBuffer(3, keep=lambda pool, view, rng: np.zeros(len(pool)))
    for part in torch.arange(8).split(2):
        level.add(part)
    assert level.samples().tolist() == [0, 1, 2]


def test_a_storage_rule_can_score_by_the_model_and_pays_for_it():
    result = result_of(keep=lambda pool, view, rng: view.losses(pool), memory=20)
    assert result["cost"]["select_flops"] == (10 + 20 + 7 * 30) * FORWARD


def test_a_buffers_state_holds_its_scores_state():
    def buffer():
        return ReplayBuffer(20, runpy.run_path(EXAMPLES / "own_score.py")["rising"])

    first, second, model, file = buffer(), buffer(), torch.nn.Linear(4, 3), io.BytesIO()
    first.add((torch.randn(20, 4), torch.arange(20) % 3))
    first.sample(5, model)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert second.state_dict()["select state"] == first.state_dict()["select state"] != {"averages": {}}


def loss_with(**hooks):
    return {"loss": type("Mine", (Loss,), hooks)}


def method_with(**hooks):
    return {"method": type("Mine", (Method,), hooks)}


def ignores_the_loss(self, step):
    step.forward(step.new)
    (loss := step.new.logits.square().mean()).backward()
    return loss


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (loss_with(old=lambda self, step, batch: 1 / 0), r"the loss Mine failed with ZeroDivisionError.*user_parts.py"),
        (loss_with(old=lambda self, step, batch: batch.logits), r"loss Mine .* old\(\) .* not one shaped \(10, 6\)"),
        (loss_with(total=lambda self, step: step.new_loss().detach()), "loss Mine does not depend on any trained"),
        (loss_with(store=lambda self, batch: batch.logits), "loss Mine must store a dict"),
        (
            loss_with(store=lambda self, batch: {"a": batch.logits.T}),
            "loss Mine must store 'a' as a tensor with 10 rows",
        ),
        (loss_with(draws=0), "draws of loss Mine"),
        (loss_with(defaults={"lr": -1}), "lr should be"),
        (loss_with(__init__=lambda self, weight: None), "loss Mine cannot be made; give its arguments as settings"),
        (method_with(gradients=lambda self, step: None), r"method Mine must return a loss from gradients\(\)"),
        (method_with(gradients=lambda self, step: step.loss()), "method Mine left no gradient"),
        (method_with(gradients=lambda self, step: step.set_gradient(torch.ones(3))), "method Mine must give set_gr"),
        (method_with(end_task=lambda self, task: task.rows), "the method Mine failed with AttributeError"),
        (
            method_with(state_dict=lambda self: self.missing, load_state_dict=print),
            "the method Mine failed with AttributeError",
        ),
        (method_with(schedule="epochs"), "schedule and source of method Mine"),
        (method_with(gradients=ignores_the_loss) | {"loss": "der++"}, "loss has no effect with method Mine"),
        (method_with(ignores="replay_batch"), "ignores of the method Mine must be a tuple"),
        (loss_with(reads=("temprature",)), "did you mean 'temperature'"),
        ({"method": USERS["method"], "passes": "joint"}, "passes has no effect with method"),
        ({"method": "agem", "loss": "scr", "crop": 1}, "loss scr has no separate new and old"),
        ({"method": USERS["loss"]}, "must be a replaybench.Method"),
        ({"loss": lambda logits, y: 0}, r"must be a replaybench.Loss, or a function of \(step\)"),
        ({"loss": USERS["loss"] + ":easy"}, "a loss takes no suffix"),
        ({"keep": lambda pool: 0}, "must take three arguments"),
        ({"keep": lambda pool, view, rng: [1]}, r"<lambda> must return one number per item, shape \(10,\)"),
        ({"keep": "resevoir"}, "did you mean 'reservoir'"),
    ],
)
def test_a_faulty_part_is_named_before_anything_trains(settings, message, tmp_path):
    with pytest.raises(ReplayBenchError, match=message):
        replaybench.run(data=GREY, device="cpu", out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
