"""Everything that is fixed before a run starts."""

import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from replaybench.data.dataset import Dataset
from replaybench.data.scenarios import Task, make_tasks
from replaybench.methods.table import METHODS, Method
from replaybench.models.building import Build, built_in, checked_build
from replaybench.randomness import Streams
from replaybench.selection import strategies
from replaybench.selection.scores import Score
from replaybench.spec import Spec
from replaybench.training.devices import device_of

_PROJECTION_WIDTH = 128


@dataclass
class Setup:
    spec: Spec
    dataset: Dataset
    score: Score | None = None  # The user's functions, where the spec names them.
    build: Build | None = None

    @property
    def method(self) -> Method:
        return METHODS[self.spec.method]

    @cached_property
    def tasks(self) -> list[Task]:
        return make_tasks(self.dataset, self.spec)

    @cached_property
    def strategy(self) -> strategies.Strategy:
        return strategy_of(self.spec.select, self.score)

    @cached_property
    def device(self) -> torch.device:
        return device_of(self.spec.device)

    def new_model(self) -> nn.Module:
        spec, dataset = self.spec, self.dataset
        seed_global_generators(Streams(spec.seed).at("weights"))
        # SCR has no classifier: the last layer serves as its projection head.
        outputs = _PROJECTION_WIDTH if spec.loss == "scr" else len(dataset.class_names)
        build = self.build or built_in(spec.model, dataset.kind, spec.head)
        return checked_build(build, spec.model, dataset.x.shape[1:], outputs)

    def new_optimizer(self, model: nn.Module, lr: float) -> torch.optim.Optimizer:
        spec, weights = self.spec, [weight for weight in model.parameters() if weight.requires_grad]
        fused = (spec.fast_paths and self.build is None and self.device.type != "mps") or None
        if spec.optimizer == "sgd":
            return torch.optim.SGD(weights, lr, spec.momentum, weight_decay=spec.weight_decay, fused=fused)
        kind = torch.optim.Adam if spec.optimizer == "adam" else torch.optim.AdamW
        return kind(weights, lr, weight_decay=spec.weight_decay, fused=fused)


def strategy_of(select: str, score: Score | None) -> strategies.Strategy:
    return strategies.parse(select if score is None else (score, *strategies.split_suffixes(select)[1]))


def seed_global_generators(rng: np.random.Generator) -> None:
    """For dropout, weight initialisation and whatever a user's code draws on."""
    seed = int(rng.integers(2**32))
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
