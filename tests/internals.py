"""Ways into a run for what no public name shows, such as its state between two steps. Prefer streams.py."""

import numpy as np
import torch
from streams import GREY

from replaybench.data.dataset import TEST, TRAIN, Dataset
from replaybench.errors import Interrupted
from replaybench.running.maker import RunMaker
from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.learner import Learner
from replaybench.training.loop import train

MAKER = RunMaker()


def run_for(**settings):
    run, unused = MAKER.make({"data": GREY, "device": "cpu", **settings})
    assert not unused
    return run


def learner_for(**settings):
    return Learner(run_for(**settings))


def trained(**settings):
    learner = learner_for(**settings)
    train(learner, Checkpoints())
    return learner


def comparable(output):
    costs = {name: value for name, value in output.result["cost"].items() if "flops" in name}
    return output.result | {"cost": costs}, output.files


def resumed_after_every_step(run, folder):
    for stops in range(200):
        try:
            output = execute(run, Checkpoints(folder / "run.ckpt", should_stop=lambda: True), True)
        except Interrupted:
            torch.rand(1)
        else:
            assert stops >= 2
            return output
    raise AssertionError("the run makes no progress")


def rows_of_steps(learner):
    """Trains, and gives each update's new rows and a list of its replayed ones."""
    steps, learn = [], learner.source.learn

    def recording(plan, new, old):
        steps.append((new.rows, [batch.rows for batch in old]))
        learn(plan, new, old)

    learner.source.learn = recording
    train(learner, Checkpoints())
    return steps


def plain_dataset(y, task=None, level=None, shape=(1, 8, 8)):
    """Every fifth sample is a test sample."""
    y = np.asarray(y)
    x = np.random.default_rng(0).integers(0, 256, (len(y), *shape), dtype=np.uint8)
    part = np.where(np.arange(len(y)) % 5 == 4, TEST, TRAIN)
    names = tuple(f"c{label}" for label in range(y.max() + 1))
    task_names = () if task is None else tuple(f"t{number}" for number in range(max(task) + 1))
    return Dataset("plain", "images", x, y, part, names, task, task_names, level)
