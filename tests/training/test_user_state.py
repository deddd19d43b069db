"""A run with a user's parts resumes exactly, or says why it cannot. These stop runs between steps, from inside."""

import collections
import copy

import numpy as np
import pytest
import torch
from internals import comparable, resumed_after_every_step, run_for, trained
from streams import noisy_net
from torch import nn
from training.test_seams import Grows, small_net
from training.test_user_parts import EXAMPLES, SMALL, USERS
from training.test_user_updates import Fisher

from replaybench import Loss, Method
from replaybench.experiments.designer import Designer
from replaybench.running.result import execute
from replaybench.running.user_parts import from_reference
from replaybench.training.checkpoints import Checkpoints


@pytest.mark.parametrize("setting", USERS)
def test_an_example_changes_the_run_and_resumes_exactly(setting, tmp_path):
    run, plain = run_for(**SMALL, **{setting: USERS[setting]}), run_for(**SMALL)
    whole = execute(run, Checkpoints(), save_model=True)
    assert whole.result["code"].keys() == {setting, "model"}
    assert run.id != plain.id and whole.files["model.pt"] != execute(plain, Checkpoints(), True).files["model.pt"]
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(whole)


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


class WithHead(Loss, nn.Module):
    needs_features = True

    def __init__(self):
        nn.Module.__init__(self)
        self.head = nn.Linear(16, 6)

    def new(self, step, batch):
        return super().new(step, batch) + self.target.loss(self.head(batch.features), batch.y)


class Freezing(Method):
    def begin_task(self, task):
        if task.number:
            self.model[1].requires_grad_(False)
            self.model[2].eval()


class Hooking(Method):
    def end_task(self, task):
        self.model[1].weight.register_hook(lambda gradient: gradient / 2)


class Growing(Method):
    def end_task(self, task):
        self.model.add_module(f"extra{task.number}", nn.Linear(6, 6))


class TeacherLeftTraining(Method):
    teacher = None

    def end_task(self, task):
        self.teacher = copy.deepcopy(self.model).eval()

    def state_dict(self):
        return {"teacher": self.teacher and self.teacher.state_dict()}

    def load_state_dict(self, state):
        self.teacher = copy.deepcopy(self.model)
        self.teacher.load_state_dict(state["teacher"])


class ModuleScore(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = {}

    def forward(self, pool, view, rng):
        self.counts |= {item: self.counts.get(item, 0) - 1 for item in pool.ids.tolist()}
        return [self.counts[item] for item in pool.ids.tolist()]


def counting_loss():
    calls = []
    return lambda step: calls.append(1) or step.new_loss() / len(calls) + step.old_loss()


@pytest.mark.parametrize(
    ("part", "warning"),
    [
        ({"loss": WithHead}, None),
        ({"method": Fisher}, None),
        ({"method": Freezing}, None),
        ({"method": Hooking}, "model changes"),
        ({"method": Growing}, None),
        ({"method": TeacherLeftTraining}, "teacher changes"),
        ({"select": ModuleScore()}, "counts changes"),
        ({"loss": counting_loss()}, "calls changes"),
    ],
)
def test_a_run_resumes_or_says_why_it_starts_again(part, warning, tmp_path, caplog):
    run, done = run_for(model=noisy_net, momentum=0.5, **part), [0]
    Designer().check([run])
    assert [warning in line for line in caplog.messages if "cannot be saved" in line] == [True] * bool(warning)
    checkpoints = {"path": tmp_path / "run.ckpt", "on_step": lambda tasks, _: done.append(tasks)}
    with pytest.raises(KeyboardInterrupt):
        execute(run, Checkpoints(**checkpoints, should_stop=lambda: done[-1] > 2.2))
    torch.rand(1)
    done.clear()
    assert comparable(execute(run, Checkpoints(**checkpoints), True)) == comparable(execute(run, Checkpoints(), True))
    assert (done[0] > 2.2) == (warning is None)


def test_a_parts_own_layer_is_seeded_and_trained(tmp_path):
    first, again, other = (
        run_for(model=noisy_net, loss=WithHead, seed=n).new_parts().loss.head.weight for n in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.allclose(trained(model=noisy_net, loss=WithHead).parts.loss.head.weight, first)
    (tmp_path / "mine.py").write_text("import torch\nlayer = torch.nn.Linear(2, 2)\n")
    assert len({(torch.rand(1), from_reference(f"{tmp_path}/mine.py:layer").checksum)[1] for _ in "ab"}) == 1


class Keeping(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.body, self.head = nn.Linear(64, 16), nn.Linear(16, classes)

    def forward(self, x):
        self.kept = {"hidden": [self.body(x.flatten(1)).relu()]}
        return self.head(self.kept["hidden"][0]), self.kept["hidden"][0]


class Sparse(Loss):
    def new(self, step, batch):
        self.old = "any attribute is the part's own"
        return super().new(step, batch) + 0.01 * batch.outputs[1].mean()

    def state_dict(self):
        return {"old": vars(self).get("old")}

    def load_state_dict(self, state):
        self.old = state["old"]


CASES = {
    "teacher": {"method": f"{EXAMPLES}/own_teacher.py:MomentumTeacher", "model": small_net, "crop": 1, "rate": 0.2},
    "phase": {"method": f"{EXAMPLES}/own_phase.py:BiasCorrection", "model": small_net, "held_out_every": 3},
    "prediction": {"method": f"{EXAMPLES}/own_prediction.py:Exemplars"},
    "heads": {"model": f"{EXAMPLES}/own_heads.py:build", "loss": f"{EXAMPLES}/own_heads.py:EveryHead", "width": 8}
    | {"select": "bald", "predict": "ncm", "precision": "bf16", "passes": "joint"},
    "growth": {"method": Grows, "model": small_net, "optimizer": "adam", "average": 0.5},
    "activations": {"loss": Sparse, "model": lambda *shape: Keeping(*shape), "select": "mir", "average": 0.5},
}


@pytest.mark.parametrize("case", CASES)
def test_what_papers_need_runs_and_resumes_exactly(case, tmp_path, caplog):
    run = run_for(memory=20, samples_per_task=20, **CASES[case])
    whole = execute(run, Checkpoints(), save_model=True)
    assert whole.result["status"] == "finished"
    assert comparable(resumed_after_every_step(run, tmp_path)) == comparable(whole) and not caplog.text
