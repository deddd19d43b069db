"""One replay run in replaybench, in a plain PyTorch loop and in Avalanche."""

import copy
import random
import time
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from replaybench.running.result import execute
from replaybench.training.checkpoints import Checkpoints
from replaybench.training.network import Network, initial_model
from replaybench.training.run import Run


@dataclass
class Work:
    seconds: float = 0.0
    trained: int = 0  # Samples through a forward and a backward pass.
    scored: int = 0  # Samples through a forward pass alone.
    accuracy: float = 0.0


def in_replaybench(run: Run) -> Work:
    result, prices = execute(run, Checkpoints()).result, Network(run).cost.prices
    cost = result["cost"]
    trained, scored = (
        (cost["flops"] - cost["select_flops"]) / prices["training"],
        cost["select_flops"] / prices["forward"],
    )
    return Work(cost["train_s"], round(trained), round(scored), result["metrics"]["accuracy"])


class Rival:
    """The run's stream and initial weights. The rivals get their inputs ready scaled, outside the timing."""

    def __init__(self, run: Run) -> None:
        inputs, self.spec, self.work = Network(run).inputs, run.spec, Work()
        self.train = [inputs.samples(task.train) for task in run.tasks]
        self.test = [inputs.samples(task.test) for task in run.tasks]
        self.model = initial_model(run).to(inputs.device)
        self.device = inputs.device
        self.optimizer = torch.optim.SGD(self.model.parameters(), run.spec.lr)
        work = self.work

        def count(model: nn.Module, inputs: tuple[Tensor]) -> None:
            if torch.is_grad_enabled():
                work.trained += len(inputs[0])
            else:
                work.scored += len(inputs[0])

        self._hook = self.model.register_forward_pre_hook(count)

    @torch.no_grad()
    def finish(self, started: float) -> Work:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.work.seconds = time.perf_counter() - started
        self._hook.remove()
        hits = [(self.model.eval()(x).argmax(1) == y).float().mean().item() for x, y in self.test]
        self.work.accuracy = sum(hits) / len(hits)
        return self.work


def in_plain_loop(run: Run) -> Work:
    rival, spec = Rival(run), run.spec
    model, optimizer, started = rival.model, rival.optimizer, time.perf_counter()
    stored_x = torch.empty(spec.memory, *rival.train[0][0].shape[1:])
    stored_y, stored_task = torch.empty(spec.memory, dtype=torch.long), torch.full((spec.memory,), len(rival.train))
    seen = 0
    for task, (xs, ys) in enumerate(rival.train):
        for x, y in zip(xs.split(spec.batch), ys.split(spec.batch), strict=True):
            optimizer.zero_grad()
            earlier = (stored_task < task + (not spec.exclude_current)).nonzero()[:, 0]
            slots = earlier[torch.randperm(len(earlier))[: spec.candidates]]
            if spec.passes == "joint":
                slots = slots[: spec.replay_batch]
                cross_entropy(model(torch.cat([x, stored_x[slots]])), torch.cat([y, stored_y[slots]])).backward()
            else:
                cross_entropy(model(x), y).backward()
                if task and spec.select == "mir":
                    slots = slots[
                        _interference(model, spec.lr, stored_x[slots], stored_y[slots]).argsort(descending=True)
                    ]
                if task:
                    slots = slots[: spec.replay_batch]
                    cross_entropy(model(stored_x[slots]), stored_y[slots]).backward()
            optimizer.step()
            for item in range(len(x)):
                slot = seen if seen < spec.memory else random.randint(0, seen)
                if slot < spec.memory:
                    stored_x[slot], stored_y[slot], stored_task[slot] = x[item], y[item], task
                seen += 1
    return rival.finish(started)


@torch.no_grad()
def _interference(model: nn.Module, lr: float, x: Tensor, y: Tensor) -> Tensor:
    ahead = copy.deepcopy(model.eval())
    for stepped, weight in zip(ahead.parameters(), model.parameters(), strict=True):
        stepped.sub_(weight.grad, alpha=lr)
    rise = cross_entropy(ahead(x), y, reduction="none") - cross_entropy(model(x), y, reduction="none")
    model.train()
    return rise


def in_avalanche(run: Run, online: bool) -> Work:
    """`online` gives Avalanche a batch at a time, so that its buffer follows the stream, and not whole tasks."""
    # Avalanche turns its own deprecation warnings back on at every step.
    with warnings.catch_warnings(record=True):
        return _train_in_avalanche(run, online)


def _train_in_avalanche(run: Run, online: bool) -> Work:
    from avalanche.benchmarks import benchmark_from_datasets, split_online_stream
    from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, MIRPlugin, ReplayPlugin
    from avalanche.training.storage_policy import ReservoirSamplingBuffer

    rival, spec, datasets = Rival(run), run.spec, []
    for x, y in rival.train:
        columns = [DataAttribute(y.tolist(), "targets"), DataAttribute([0] * len(y), "targets_task_labels", True)]
        datasets.append(AvalancheDataset(torch.utils.data.TensorDataset(x.cpu(), y.cpu()), data_attributes=columns))
    if spec.select == "mir":
        plugin = MIRPlugin(spec.replay_batch, spec.memory, spec.candidates)
    else:
        plugin = ReplayPlugin(spec.memory, spec.batch, spec.replay_batch, False, ReservoirSamplingBuffer(spec.memory))
    learner = Naive(
        model=rival.model,
        optimizer=rival.optimizer,
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=spec.batch,
        plugins=[plugin],
        device=rival.device,
        evaluator=EvaluationPlugin(loggers=[]),
    )
    stream, started = benchmark_from_datasets(train=datasets).train_stream, time.perf_counter()
    for task in stream:
        learner.train(split_online_stream([task], spec.batch) if online else task)
    return rival.finish(started)
