"""The model in training, with its optimiser and inputs. Objectives and replay sources work through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from replaybench.errors import ReplayBenchError
from replaybench.models.building import norms_of_one_value, treats_samples_alike
from replaybench.models.classifiers import ResNet18
from replaybench.randomness import Streams
from replaybench.selection.isolation import Norm, norm_layers
from replaybench.selection.lookahead import Stepped
from replaybench.selection.pool import Pool
from replaybench.selection.view import ModelView
from replaybench.training.cost import Cost, prices_of
from replaybench.training.inputs import Batch, Inputs
from replaybench.training.setup import Setup


class Network:
    optimizer: torch.optim.Optimizer  # Made by `new_optimizer`.

    def __init__(self, setup: Setup) -> None:
        self.setup, self.spec = setup, setup.spec
        self.streams = Streams(setup.spec.seed)
        training_rows = np.concatenate([task.train for task in setup.tasks])
        self.inputs = Inputs(setup.dataset, setup.spec, setup.device, training_rows)
        self.model = self.new_model()
        self.cost = Cost(prices_of(self.model, setup.dataset.x.shape[1:]), setup.device)
        self._flat_norms = norms_of_one_value(self.model, self.inputs.x(training_rows[:1]))
        if self._flat_norms and setup.spec.batch == 1 and not (setup.method.replays and setup.spec.passes == "joint"):
            raise ReplayBenchError(f"the batch norm of model {setup.spec.model} cannot train on a batch of 1")
        # One pass then equals two, and training logits equal evaluation logits.
        self.treats_samples_alike = setup.spec.fast_paths and treats_samples_alike(self.model)
        self.uses_global_randomness = not self.treats_samples_alike or setup.score is not None

    def new_model(self) -> nn.Module:
        model = self.setup.new_model().to(self.setup.device)
        if self.spec.fast_paths and isinstance(model, ResNet18):
            model.use_fast_layout()
        return model

    def new_optimizer(self, is_base: bool) -> None:
        if self.spec.freeze_norm and not is_base:
            for layer in norm_layers(self.model):
                layer.requires_grad_(False)
        self.optimizer = self.setup.new_optimizer(self.model, self.spec.base_lr if is_base else self.spec.lr)

    def forward(self, *batches: Batch) -> None:
        """One training pass over all the batches, which sets their logits."""
        if len(batches) == 1:
            with self._able_to_take(len(batches[0])):
                batches[0].logits = self.model(batches[0].x)
        else:
            logits = self.model(torch.cat([batch.x for batch in batches]))
            for batch, part in zip(batches, logits.split_with_sizes([len(batch) for batch in batches]), strict=True):
                batch.logits = part
        self.cost.count("training", sum(map(len, batches)))

    @contextmanager
    def _able_to_take(self, samples: int) -> Iterator[None]:
        """Batch norm over a single value has no statistics, so a lone sample uses the stored ones."""
        resting = [layer for layer in self._needing_two() if layer.training] if samples == 1 else []
        for layer in resting:
            layer.training = False
        try:
            yield
        finally:
            for layer in resting:
                layer.training = True

    def _needing_two(self) -> list[nn.Module]:
        layers = norm_layers(self.model)
        return [layers[position] for position in self._flat_norms]

    def view(self, incoming: Callable[[], Pool], stepped: Stepped | None = None, norm: Norm | None = None) -> ModelView:
        norm, count = norm or self.spec.scoring_norm, self.cost.count_selection
        return ModelView(self.model, None, norm, incoming, self.optimizer, stepped, count, self.treats_samples_alike)
