"""The model in training, with its optimiser, inputs and cost."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replaybench.data.parts import held_out
from replaybench.errors import Blame, ReplayBenchError
from replaybench.methods.base import Batch
from replaybench.methods.moments import ClassMeans
from replaybench.models.adapting import allow_lone_samples, use_bfloat16
from replaybench.models.building import (
    Build,
    as_built,
    checked_build,
    logits_in,
    treats_samples_alike,
    with_each_tensor,
)
from replaybench.muon import Muon
from replaybench.randomness import Streams
from replaybench.selection.access import Access
from replaybench.selection.isolation import (
    Norm,
    computed_tensors,
    evaluation_copy,
    isolated,
    kept_random_state,
    norm_layers,
    seed_global_generators,
)
from replaybench.selection.layers import through_head
from replaybench.selection.lookahead import Stepped
from replaybench.selection.pool import Pool
from replaybench.selection.view import DROPOUT_REMEDY, ModelView
from replaybench.targets import Target
from replaybench.training.cost import Cost
from replaybench.training.flops import prices_of
from replaybench.training.inputs import Inputs, blank_pair
from replaybench.training.run import Run

_NO_BLAME = nullcontext()


def initial_model(run: Run, build: Build | None = None) -> nn.Module:
    spec, dataset = run.spec, run.dataset
    parts, build = run.parts, build or _users_build(run) or run.family.builder(spec, dataset)
    assert build is not None
    seed_global_generators(Streams(spec.seed).at("weights"))
    width = parts.loss.outputs or run.target.width(dataset)
    return parts.method.network(partial(checked_build, build, spec.model, blank_pair(dataset), width), spec, dataset)


def _users_build(run: Run) -> Build | None:
    return run.functions["model"].load() if "model" in run.functions else None


def described(value: Any) -> str:
    return f"one shaped {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _sequence_losses(target: Target, model: nn.Module, samples: tuple[Tensor, Tensor]) -> Tensor:
    """Not a method of `Network`, since that would form a reference cycle and keep a finished run's weights alive."""
    return torch.cat([target.losses(model(x), x) for x in samples[0].split(target.samples_in_a_pass)])


def _count_its_flops(cost: Cost, optimizer: Any, *_: object) -> None:
    cost.add({"flops": optimizer.flops_of_last_step})


def _rows_of(rows: slice, samples: int, output: Tensor) -> Tensor:
    """An output without a row for each sample, such as a penalty, goes to every batch whole."""
    return output[rows] if output.shape[:1] == (samples,) else output


class Network:
    optimizer: torch.optim.Optimizer  # Made by `new_optimizer`.

    def __init__(self, run: Run, build: Build | None = None) -> None:
        """`build`, if given, makes a model in place of the one that the settings name."""
        self.run, self.spec, self.dataset, self.tasks = run, run.spec, run.dataset, run.tasks
        self.device, self.streams = run.device, Streams(run.spec.seed)
        method = run.parts.method
        self.target, self.keeps_sums = run.target, method.keeps_sums
        self._access = Access(loss=partial(_sequence_losses, self.target) if self.target.is_sequence else None)
        self._build = build or _users_build(run)
        self.is_built_in = self._build is None
        self._restarts, training_rows = method.restarts, [task.train for task in self.tasks]
        self.inputs = Inputs(self.dataset, run.spec, self.device, training_rows, self.target, is_linear=self.keeps_sums)
        self.cost = Cost(self.device)
        self.loss_total = torch.zeros((), device=self.device)  # Only whether it is finite matters.
        self.new_model()
        # If so, two batches can share a pass, and a training pass gives the logits that evaluation would.
        self.treats_samples_alike = run.spec.fast_paths and treats_samples_alike(self.model)
        self.uses_global_randomness = not self.treats_samples_alike or bool(run.functions)

    def new_model(self) -> None:
        self.model = initial_model(self.run, self._build).to(self.device)
        if allow_lone_samples(self.model, self.inputs.x(self.tasks[0].train[:1])):
            if self.spec.batch == 1 and self.spec.passes != "joint":
                raise ReplayBenchError(f"the batch norm of model {self.spec.model} cannot train on a batch of 1")
            if self.spec.reestimate_norm and self.spec.memory == 1:
                raise ReplayBenchError(f"reestimate_norm needs a memory of 2 or more with model {self.spec.model}")
        # After the look at the norm layers, since the fast layout folds them away in evaluation.
        self.run.family.finish(self.model, self.run)
        labels = [torch.zeros(2, dtype=torch.long)] if self.keeps_sums else []
        self.cost.prices = self.cost.prices or prices_of(self.model, blank_pair(self.dataset), *labels)
        if self.spec.precision == "bf16":
            use_bfloat16(self.model, self.inputs.x(self.tasks[0].train[:1]))
        self.cost.watch(self.model, self.run.has_users_update)

    def follow_scale(self, task: int, is_new: bool) -> None:
        """Standardises by all the tasks so far, if the learner can follow that. `is_new` is false on resuming."""
        if self._restarts:
            self.inputs.standardize_for(task)
        elif isinstance(self.model, ClassMeans) and not self.spec.random_features:
            self.inputs.standardize_for(task)  # Sums of the features themselves can follow a change of scale exactly.
            if is_new and task and (moments := self.inputs.feature_moments) is not None:
                (old_mean, old_spread), (mean, spread) = moments[task - 1 : task + 1].double()
                self.model.rescale(old_spread / spread, (old_mean - mean) / spread)

    def measure_prices(self) -> None:
        self.cost.prices |= prices_of(self.model, blank_pair(self.dataset))

    def new_optimizer(self, is_base: bool, parts_weights: Sequence[Tensor]) -> None:
        spec = self.spec
        if spec.freeze_norm and not is_base:
            for layer in norm_layers(self.model):
                layer.requires_grad_(False)
        weights = [weight for weight in (*self.model.parameters(), *parts_weights) if weight.requires_grad]
        weights = weights or [torch.empty(0)]  # A method that keeps sums has none, which an optimiser refuses.
        lr = spec.base_lr if is_base else spec.lr
        fused = (spec.fast_paths and self.run.family.allows_fused_optimizer and self.device.type != "mps") or None
        if spec.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(weights, lr, spec.momentum, weight_decay=spec.weight_decay, fused=fused)
        elif spec.optimizer == "muon":
            if all(weight.ndim <= 2 for weight in weights):
                raise ReplayBenchError(f"optimizer=muon is for convolutions, and model {spec.model} trains none")
            self.optimizer = Muon(weights, lr, spec.weight_decay)
            self.optimizer.register_step_post_hook(partial(_count_its_flops, self.cost))
        else:
            kind = torch.optim.Adam if spec.optimizer == "adam" else torch.optim.AdamW
            # A graph needs the count of steps on the device, where only fused Adam keeps it.
            is_graph = spec.engine == "graph" and self.device.type != "mps"
            options: dict[str, Any] = {
                "fused": fused or is_graph or None,
                "capturable": is_graph and self.device.type == "cuda",
            }
            self.optimizer = kind(weights, lr, weight_decay=spec.weight_decay, **options)

    def set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def untrained(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """The weights that ask for gradients, but that the optimiser does not hold."""
        held = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        return [weight for weight in weights if weight.requires_grad and weight not in held]

    def follow_new_layers(self, weights: Sequence[Tensor]) -> None:
        """Makes the optimiser hold just these weights. Those that it held already keep their momentum."""
        added, present = self.untrained(weights), set(weights)
        for group in self.optimizer.param_groups:
            for gone in (weight for weight in group["params"] if weight not in present):
                self.optimizer.state.pop(gone, None)
            group["params"] = [weight for weight in group["params"] if weight in present]
        self.optimizer.param_groups[0]["params"] += added
        self.cost.mark(self.model)
        self.measure_prices()
        self.treats_samples_alike &= treats_samples_alike(self.model)
        vars(self).pop("head_width", None)

    @cached_property
    def activations(self) -> set[tuple[str, str]]:
        """The attributes on which the model leaves what a pass computed, each with its class's name."""
        twin = evaluation_copy(self.model)
        with kept_random_state(), torch.enable_grad(), self.cost.watching(False):
            twin(self.inputs.x(self.tasks[0].train[:2]))
        return {(type(module).__name__, name) for module, name, _ in computed_tensors(twin)}

    def clear_gradients(self) -> None:
        """The optimiser's own zero_grad would take a twentieth of a small network's step."""
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def forward(self, batches: Sequence[Batch], with_features: bool) -> None:
        """One training pass over all the batches, which sets their logits."""
        sizes = [len(batch) for batch in batches]
        x = batches[0].x if len(batches) == 1 else torch.cat([batch.x for batch in batches])
        outputs = None

        def logits_of_all() -> Tensor:
            nonlocal outputs
            return logits_in(outputs := as_built(self.model)(x))

        if with_features:
            seen = through_head(self.model, logits_of_all, "needs_features takes that layer's input")
            for batch, features in zip(batches, seen.features.reshape(len(x), -1).split_with_sizes(sizes), strict=True):
                batch.features = features
        else:
            logits_of_all()
        if isinstance(outputs, Tensor):
            for batch, logits in zip(batches, outputs.split_with_sizes(sizes) if sizes[1:] else [outputs], strict=True):
                batch.logits = batch.outputs = logits
            return
        for batch, end in zip(batches, itertools.accumulate(sizes), strict=True):
            batch.outputs = with_each_tensor(partial(_rows_of, slice(end - len(batch), end), len(x)), outputs)
            batch.logits = logits_in(batch.outputs)

    @cached_property
    def rows_for_stopping(self) -> np.ndarray:
        """A tenth of each task's training rows, in whole groups, for early stopping where there are no others."""
        rows, groups = np.concatenate([task.train for task in self.tasks]), self.dataset.groups
        strata = np.repeat(np.arange(len(self.tasks)), [len(task.train) for task in self.tasks])
        draws = self.streams.at("early stopping").random(len(rows))
        return rows[held_out(strata, rows if groups is None else groups[rows], 0.1, draws)]

    @cached_property
    def head_width(self) -> int:
        with isolated(self.model), torch.no_grad():
            forward = partial(self.model, self.inputs.x(self.tasks[0].train[:1]))
            return through_head(self.model, forward, DROPOUT_REMEDY).features.shape[-1]

    def view(
        self, incoming: Batch | np.ndarray | None, stepped: Stepped | None = None, norm: Norm | None = None
    ) -> ModelView:
        """The model as a strategy sees it. `incoming` is the new batch, or its rows."""
        pool_of: Callable[[Any], Pool] = self.inputs.pool_of if isinstance(incoming, Batch) else self.inputs.pool
        new = None if incoming is None else partial(pool_of, incoming)
        norm, count, is_stateless = norm or self.spec.scoring_norm, self.cost.count_selection, self.treats_samples_alike
        model, access, target = self.model, self._access, self.target
        return ModelView(model, access, norm, new, self.optimizer, stepped, count, is_stateless, target, self._watch)

    def _watch(self, values: Tensor) -> None:
        """A score that is NaN or infinite makes the run count as diverged."""
        self.loss_total += (values * 0).sum()

    def blame(self, setting: str) -> AbstractContextManager[None]:
        return Blame(f"the {setting} {getattr(self.spec, setting)}") if setting in self.run.functions else _NO_BLAME
