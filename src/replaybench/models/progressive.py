"""Progressive networks (Rusu et al., 2016): a column for each task, which reads the columns before it."""

import torch
from torch import Tensor, nn

from replaybench.models.classifiers import MLP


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

    def __init__(self, first: MLP, tasks: int) -> None:
        super().__init__()
        later = (MLP((first.first.in_features,), first.head.out_features) for _ in range(1, tasks))
        self.columns = nn.ModuleList(
            [Column(first, 0), *(Column(network, n) for n, network in enumerate(later, start=1))]
        )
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
