"""Users' scores, storage rules, losses and methods are run as the built-in ones are."""

import collections
import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from streams import (
    GREY,
    PUZZLES,
    comparable,
    learner_for,
    noisy_net,
    result_of,
    resumed_after_every_step,
    rows_of_steps,
    run_for,
    trained,
)
from torch.nn.functional import cross_entropy, mse_loss

import replaybench
from replaybench import Loss, Method, ReplayBenchError, ReplayBuffer
from replaybench.experiments.designer import Designer
from replaybench.methods.agem import projected
from replaybench.running.result import execute
from replaybench.targets import TARGETS, Classification
from replaybench.training.checkpoints import Checkpoints

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
OWN = {
    "select": f"{EXAMPLES}/own_score.py:rising",
    "keep": f"{EXAMPLES}/own_storage.py:rule",
    "loss": f"{EXAMPLES}/own_loss.py:distil",
    "method": f"{EXAMPLES}/own_method.py:agem",
}
SMALL = {"model": noisy_net, "memory": 20, "replay_batch": 4, "candidates": 12}
FORWARD = 2 * (64 * 400 + 400 * 400 + 400 * 6)


def same_training(first, second):
    torch.testing.assert_close(first.network.model.state_dict(), second.network.model.state_dict(), rtol=0, atol=0)
    assert first.network.cost.totals["flops"] == second.network.cost.totals["flops"]


@pytest.mark.parametrize("setting", OWN)
def test_an_example_changes_the_run_and_resumes_exactly(setting, tmp_path):
    run, plain = run_for(**SMALL, **{setting: OWN[setting]}), run_for(**SMALL)
    whole = execute(run, Checkpoints(), save_model=True)
    assert whole.result["code"].keys() == {setting, "model"}
    assert run.id != plain.id and whole.files["model.pt"] != execute(plain, Checkpoints(), True).files["model.pt"]
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(whole)


def test_all_four_go_to_workers_together(tmp_path):
    settings = {"data": GREY, "device": "cpu", "memory": 20, **OWN, "select": [OWN["select"]]}
    records = replaybench.compare(seeds=1, jobs=2, **settings)
    here = result_of(**settings | {"select": OWN["select"]})
    assert [record["id"] for record in records][1:] == [here["id"]]
    assert (records[1]["accuracy"], records[1]["flops"]) == (here["metrics"]["accuracy"], here["cost"]["flops"])


def test_a_parts_code_and_arguments_name_the_run_but_its_folder_does_not(tmp_path):
    def id_with(name, old="", new=""):
        (tmp_path / name).write_text((EXAMPLES / "own_loss.py").read_text().replace(old, new))
        return run_for(loss=f"{tmp_path / name}:distil").id

    assert run_for(loss=OWN["loss"]).id == id_with("a.py") != id_with("b.py", "weight=1.0", "weight=2.0")


def test_own_parts_are_paired_with_the_built_in_ones():
    plain, users = trained(**SMALL), trained(**SMALL, method=OWN["method"], loss=OWN["loss"])
    assert np.array_equal(plain.source.usage.by_row, users.source.usage.by_row)
    assert np.array_equal(plain.source.stored_rows(), users.source.stored_rows())


@pytest.mark.parametrize(
    ("reference", "expected"), [([0.0, 2], [1, 0]), ([0.0, -2], [1, -1]), ([0.0, 0], [1, -1]), ([-1.0, 0], [0, -1])]
)
def test_agem_projects_only_a_harmful_gradient(reference, expected):
    assert projected(torch.tensor([1.0, -1]), torch.tensor(reference)).tolist() == expected


@pytest.mark.parametrize("settings", [{}, SMALL | {"select": "mir"}, {"model": "resnet18", "samples_per_task": 10}])
def test_the_agem_example_gives_the_built_ins_numbers(settings):
    same_training(trained(method="agem", **settings), trained(method=OWN["method"], **settings))


def test_agem_is_its_definition_written_out():
    learner, projections = learner_for(method="agem", memory=20), 0
    model, x = copy.deepcopy(learner.network.model), learner.network.inputs.samples
    steps = rows_of_steps(learner)
    for new, old in steps:
        weights = list(model.parameters())
        g, *q = (
            torch.nn.utils.parameters_to_vector(
                torch.autograd.grad(cross_entropy(model(x(rows)[0]), x(rows)[1]), weights)
            )
            for rows in (new, *old)
        )
        if q and g @ q[0] < 0:
            g, projections = g - (g @ q[0]) / (q[0] @ q[0]) * q[0], projections + 1
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(weights) - 0.1 * g, weights)
    assert projections > 2
    torch.testing.assert_close(learner.network.model.state_dict(), model.state_dict())


class OwnDer(Loss):
    draws = 2

    def store(self, batch):
        return {"logits": batch.logits}

    def old(self, step, first, second):
        return 0.1 * mse_loss(first.logits, first.stored["logits"]) + 0.5 * cross_entropy(second.logits, second.y)


@pytest.mark.parametrize("settings", [SMALL | {"base_epochs": 1}, PUZZLES | {"samples_per_task": 3, "base_epochs": 1}])
def test_a_user_can_write_der(settings):
    same_training(trained(loss="der++", **settings), trained(loss=OwnDer, **settings))


def test_a_function_can_be_a_loss_or_a_method():
    def summed(step):
        return step.new_loss() + step.old_loss()

    def descend(step):
        (loss := step.loss()).backward()
        return loss

    plain = trained(**SMALL)
    same_training(plain, trained(**SMALL, loss=summed))
    same_training(plain, trained(**SMALL, method=descend))


def test_a_column_returns_with_its_own_item():
    class Tagged(Loss):
        def store(self, batch):
            return {"sum": batch.x.flatten(1).sum(1)}

        def old(self, step, batch):
            assert torch.equal(batch.stored["sum"], batch.x.flatten(1).sum(1))
            return super().old(step, batch)

    for keep in ("reservoir", "ring", "herding", OWN["keep"]):
        assert trained(loss=Tagged, memory=4, replay_batch=4, keep=keep).source.usage.by_class.sum() > 0


class Watchful(Method):
    """Has a teacher, and notes each task's start and end."""

    def __init__(self):
        self.events, self.teacher = [], None

    def begin_task(self, task):
        self.events.append(("begin", task.number))

    def end_task(self, task):
        self.events.append(("end", task.number, task.is_last, sum(map(len, task.batches(7)))))
        self.teacher = copy.deepcopy(self.model)

    def gradients(self, step):
        if self.teacher:
            with torch.no_grad():
                self.teacher(step.new.x)
        return super().gradients(step)


def test_a_method_is_told_of_tasks_and_pays_for_its_teacher():
    learner = trained(method=Watchful)
    expected = [event for n in range(3) for event in (("begin", n), ("end", n, n == 2, 30))]
    assert learner.parts.method.events == expected
    assert learner.network.cost.totals["flops"] == result_of()["cost"]["flops"] + 60 * FORWARD
    assert trained(method=Watchful, base_epochs=1).parts.method.events == expected[1:]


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


class Counting:
    def __init__(self):
        self.counts = self.empty()

    def empty(self):
        return {}

    def __call__(self, pool, view, rng):
        for item in pool.ids:
            self.counts[item] = self.counts.get(item, np.float32(0)) + np.float32(0.1)
        return [-self.counts[item] for item in pool.ids]


class Saved(Counting):
    def state_dict(self):
        return {"counts": self.counts, "array": np.arange(3)}

    def load_state_dict(self, state):
        assert isinstance(state["array"], np.ndarray)
        self.counts = state["counts"]


class WithClassDefault(Saved):
    unused = 0

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.unused = 0


class Unsavable(Saved):
    def empty(self):
        return collections.defaultdict(float)


class Forgetful(Saved):
    def load_state_dict(self, state):
        pass


def in_a_closure():
    counting = Counting()
    return lambda pool, view, rng: counting(pool, view, rng)


@pytest.mark.parametrize(
    ("score", "warning"),
    [
        (Saved(), None),
        (WithClassDefault(), None),
        (Counting(), "counts changes"),
        (Forgetful(), "counts changes"),
        (in_a_closure(), "counts changes"),
        (Unsavable(), "holds a defaultdict"),
    ],
)
def test_state_that_cannot_be_saved_is_named_and_never_resumed_wrongly(score, warning, tmp_path, caplog):
    run, done = run_for(**SMALL, select=score), [0]
    with pytest.raises(KeyboardInterrupt):
        execute(
            run, Checkpoints(tmp_path / "c", should_stop=lambda: done[-1] > 2.2, on_step=lambda n, _: done.append(n))
        )
    assert comparable(execute(run, Checkpoints(tmp_path / "c"), True)) == comparable(execute(run, Checkpoints(), True))
    if isinstance(score, Counting):  # An object is tried before anything trains.
        caplog.clear()
        Designer().check([run])
    assert [f"select={run.spec.select} cannot be saved" in line and warning in line for line in caplog.messages] == (
        [True] if warning else []
    )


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
        (loss_with(old=lambda self, step, batch: 1 / 0), r"the loss Mine failed with ZeroDivisionError.*own_parts.py"),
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
        ({"method": OWN["method"], "passes": "joint"}, "passes has no effect with method"),
        ({"method": "agem", "loss": "scr", "crop": 1}, "loss scr has no separate new and old"),
        ({"method": OWN["loss"]}, "must be a replaybench.Method"),
        ({"loss": lambda logits, y: 0}, r"must be a replaybench.Loss, or a function of \(step\)"),
        ({"loss": OWN["loss"] + ":easy"}, "a loss takes no suffix"),
        ({"keep": lambda pool: 0}, "must take three arguments"),
        ({"keep": lambda pool, view, rng: [1]}, r"<lambda> must return one number per item, shape \(10,\)"),
        ({"keep": "resevoir"}, "did you mean 'reservoir'"),
    ],
)
def test_a_faulty_part_is_named_before_anything_trains(settings, message, tmp_path):
    with pytest.raises(ReplayBenchError, match=message):
        replaybench.run(data=GREY, device="cpu", out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_what_is_learned_is_apart_from_what_groups(monkeypatch):
    class Parity(Classification):
        def of(self, dataset):
            return dataset.y.astype(np.int64) % 2

    monkeypatch.setitem(TARGETS, "class", Parity())
    for select in ("loss", "mir", "max-loss", "loss:balanced"):
        learner = trained(select=select, keep="class-balanced", memory=12, updates=5)
        x, _ = learner.network.inputs.samples(np.arange(90))
        assert learner.network.model(x).argmax(1).unique().tolist() == [0, 1]
        assert np.mean(learner.progress.matrix[-1]) > 0.8
        assert np.bincount(learner.source.memory.stored().labels).tolist() == [2] * 6
