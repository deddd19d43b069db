"""Progressive networks (Rusu et al., 2016): a column for each task, which reads the frozen columns before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.data.dataset import Dataset
from replaybench.methods.base import Method
from replaybench.models.classifiers import MLP
from replaybench.spec import Spec

_MOST_TASKS = 32  # The adapters grow with its square, and then take 0.7 GB.


class Adapter(nn.Module):
    """U ReLU(V (a c)), where c holds one layer's activations in all the earlier columns."""

    def __init__(self, columns: int, layer: nn.Linear) -> None:
        super().__init__()
        self.scale = nn.Parameter(0.1 * torch.rand(()))
        self.reduce = nn.Linear(columns * layer.in_features, layer.in_features, bias=False)
        self.lateral = nn.Linear(layer.in_features, layer.out_features, bias=False)

    def forward(self, earlier: list[Tensor]) -> Tensor:
        return self.lateral(self.reduce(self.scale * torch.cat(earlier, 1)).relu())


class Column(nn.Module):
    def __init__(self, network: MLP, earlier: int) -> None:
        super().__init__()
        self.own = network  # Saved models have this name in their keys.
        if earlier:
            self.into_second, self.into_head = Adapter(earlier, network.second), Adapter(earlier, network.head)

    def hidden(self, x: Tensor, earlier_firsts: list[Tensor]) -> tuple[Tensor, Tensor]:
        first = self.own.first(x.flatten(1)).relu()
        second = self.own.second(first)
        return first, (second + self.into_second(earlier_firsts) if earlier_firsts else second).relu()

    def forward(self, x: Tensor, earlier_firsts: list[Tensor], earlier_seconds: list[Tensor]) -> Tensor:
        logits = self.own.head(self.hidden(x, earlier_firsts)[1])
        return logits + self.into_head(earlier_seconds) if earlier_seconds else logits


class Columns(nn.Module):
    """All are there from the start. Only the task's own gets a gradient, and an optimiser leaves the rest alone."""

    def __init__(self, build: Callable[[], Any], tasks: int) -> None:
        super().__init__()
        self.columns = nn.ModuleList(Column(build(), earlier) for earlier in range(tasks))
        self.task = 0  # The one in training.

    def forward(self, x: Tensor, task: int | None = None) -> Tensor:
        *earlier, network = list(self.columns)[: 1 + (self.task if task is None else task)]
        firsts: list[Tensor] = []
        seconds: list[Tensor] = []
        with torch.no_grad():
            for column in earlier:
                assert isinstance(column, Column)
                first, second = column.hidden(x, firsts)
                firsts, seconds = [*firsts, first], [*seconds, second]
        return network(x, firsts, seconds)


class Progressive(Method):
    summary = "one pass, with a new column for each task beside the frozen ones; needs test_mask=task"
    source = None
    needs_classes, needs_host = True, False

    model: Columns

    def network(self, build: Callable[[], nn.Module], settings: Spec, dataset: Dataset) -> nn.Module:
        return Columns(build, settings.task_count)

    def enter_task(self, task: int) -> bool:
        self.model.task = task
        return True

    def further_networks(self) -> list[nn.Module]:
        return list(self.model.columns)[1:]

    def as_tested_on(self, task: int, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return partial(model, task=task)

    def conflict(self, settings: Spec) -> str | None:
        faults = {
            "needs to know where tasks end, which a blurry stream does not tell": settings.scenario == "blurry",
            f"has columns of mlp only, not of {settings.model}; set model=mlp": settings.model != "mlp",
            "needs the task at test time; set test_mask=task": settings.test_mask != "task",
            "has linear heads only; set head=linear": settings.head != "linear",
            "runs in float32 only; set precision=float32": settings.precision != "float32",
            "shares no base initialisation; set epochs in place of base_epochs": settings.base_epochs > 0,
            f"takes at most {_MOST_TASKS} tasks, not {settings.task_count}": settings.task_count > _MOST_TASKS,
        }
        return next((f"method=progressive {fault}" for fault, holds in faults.items() if holds), None)
