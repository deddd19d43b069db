"""The read-only view of a model that scores, rules and storage policies get."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim import Optimizer

from replaybench.errors import Diverged, ReplayBenchError
from replaybench.selection import item_gradients, layers
from replaybench.selection.access import Access, recurrent_gradients, usual_target
from replaybench.selection.isolation import Norm, isolated
from replaybench.selection.lookahead import Stepped, as_vector, stepped_weights, trained_parameters, weights_replaced
from replaybench.selection.pool import Pool
from replaybench.targets import CLASSIFICATION, Target

_LARGEST_PASS = 256
_DROPOUT_SAMPLES = 10
DROPOUT_REMEDY = "bald puts its dropout before that layer, so choose another score"


class ModelView:
    """Runs the model on pools, without changing it.

    Results are on the pool's device, and in float64, because a float32 softmax saturates at a logit gap of 17.
    """

    def __init__(
        self,
        model: nn.Module | None,
        access: Access | None = None,
        norm: Norm = "running",
        incoming: Callable[[], Pool] | None = None,
        optimizer: Optimizer | None = None,
        stepped: Stepped | None = None,
        count: Callable[[str, int], None] = lambda kind, samples: None,
        is_stateless: bool = False,
        target: Target = CLASSIFICATION,
        watch: Callable[[Tensor], None] = lambda values: None,
    ) -> None:
        """`stepped` gives the look-ahead weights, for a caller that has the incoming batch's gradient already.

        `count` is called for every pass. `is_stateless` says that the model has no mode, buffers or randomness to
        protect. `watch` is given values to check for NaN later, since a captured step may not read them.
        """
        self._model, self._access, self._norm = model, access or Access(), norm
        self._incoming, self._optimizer, self._stepped = incoming, optimizer, stepped
        self._count, self._is_stateless, self._target = count, is_stateless, target
        self._weights: dict[Tensor, Tensor] | None = None
        self._outputs: list[Tensor] = []
        self.watch = watch

    def logits(self, pool: Pool) -> Tensor:
        """Shaped (items, classes)."""
        if pool.known_logits is not None and self._weights is None:
            return self._exported(pool.known_logits.detach(), pool)
        return self._passes(pool, "forward", lambda part: self._forward(part.samples))

    def losses(self, pool: Pool) -> Tensor:
        """Each item's loss."""
        if self._access.loss:
            return self._passes(pool, "forward", self._users_losses)
        logits = self.logits(pool)
        return self._target.losses(logits, self._target.beside(logits, pool.targets))

    def features(self, pool: Pool, final: bool = False) -> Tensor:
        """Shaped (items, features). `final` asks for the last layer's input even if the model offers an embedding."""
        embeds = not final and self._access.features is None and self._access.forward is None
        if embeds and hasattr(self._network, "replay_features"):
            return self._passes(pool, "embedding", lambda part: _flat(self._embedding(part.samples)))
        return self._passes(pool, "forward", self._named_or_final_features)

    def dropout_logits(self, pool: Pool, rng: np.random.Generator, n: int = _DROPOUT_SAMPLES, p: float = 0.5) -> Tensor:
        """Shaped (items, n, classes). Each of n dropout masks before the last layer is one network for all items."""
        scales: list[Tensor] = []

        def sample(part: Pool) -> Tensor:
            forward = partial(self._forward, part.samples)
            seen = layers.through_head(self._network, forward, DROPOUT_REMEDY)
            if not scales:
                kept = dropout_noise(rng, seen.width, n) >= p
                scales.append(torch.as_tensor(kept).to(seen.inputs[0]) / (1 - p))
            if seen.head_gives_logits:
                return layers.head_under_scales(seen, scales[0])
            self._count("forward", n * len(seen.logits))
            with isolated(self._network, "as-is"):
                return torch.stack([layers.with_input_scaled(seen.heads, s, forward) for s in scales[0]], dim=1)

        return self._passes(pool, "forward", sample)

    @property
    def incoming(self) -> Pool:
        """The new batch that this draw is for."""
        if self._incoming is None:
            raise ReplayBenchError("this strategy needs the new batch: pass incoming=(x, y)")
        return self._incoming()

    def lookahead(self) -> "ModelView":
        """The view after one step of the optimiser on the incoming batch's loss."""
        if self._optimizer is None or self._incoming is None:
            raise ReplayBenchError("this strategy looks one step ahead: pass incoming=(x, y) and optimizer=...")
        ahead = copy.copy(self)
        if self._stepped:
            ahead._weights = self._stepped()
        else:
            weights = trained_parameters(self._optimizer)
            with isolated(self._network, "as-is"):
                gradients = self._gradients(self.incoming, weights)
            ahead._weights = stepped_weights(self._optimizer, dict(zip(weights, gradients, strict=True)))
        # The look-ahead model is thrown away, so it must not update the real normalisation statistics.
        ahead._norm = "batch" if self._norm == "update" else self._norm
        return ahead

    def gradient(self, pool: Pool) -> Tensor:
        """The gradient of the pool's mean loss, as one vector in the model's own type and device."""
        weights = [weight for weight in self._network.parameters() if weight.requires_grad]
        with isolated(self._network):
            return as_vector(self._gradients(pool, weights), weights)

    def gradient_cosines(self, pool: Pool, others: Pool, batches: int) -> Tensor:
        """Shaped (items, batches): each item's own gradient against that of each of so many even parts of `others`."""
        parts = np.array_split(np.arange(len(others)), batches)
        if self._is_stateless and (linear := item_gradients.linear_layers(self._network)):
            of_pool = item_gradients.factors_of(linear, partial(self._trained_losses, pool))
            of_others = item_gradients.factors_of(linear, partial(self._trained_losses, others))
            return item_gradients.cosines(of_pool, of_others, [len(part) for part in parts])
        directions = normalize(torch.stack([self.gradient(others[part]) for part in parts]))
        return torch.stack([directions @ normalize(self.gradient(pool[[item]]), dim=0) for item in range(len(pool))])

    def refuse_other_targets(self, pool: Pool, classes: int) -> None:
        """Refuses to score by a softmax where the targets are not classes, as in regression or multi-label learning."""
        if pool.items.targets or "label" in pool.items.columns or pool.is_on_device:
            return
        some = (pool if len(pool) <= _LARGEST_PASS else pool[:_LARGEST_PASS]).samples
        targets = usual_target(some)
        is_like_logits = isinstance(targets, Tensor) and targets.shape[1:] == (classes,)
        if is_like_logits and _are_probabilities(targets):
            return
        has_other_loss = self._access.loss is not None and self._access.labels_of(some) is None
        if has_other_loss or _are_values_to_predict(targets, classes):
            raise ReplayBenchError(
                "this strategy needs class probabilities, but the targets are not classes; select by loss, with "
                "loss=..., or if the model is a classifier, give each sample's class with labels=..."
            )

    def refuse_non_finite(self) -> None:
        if not all(output.isfinite().all() for output in self._outputs):
            raise Diverged("the model's outputs are NaN or infinite, so samples cannot be ranked")

    @property
    def _network(self) -> nn.Module:
        if self._model is None:
            raise ReplayBenchError("this strategy needs the model: pass model=...")
        return self._model

    def _forward(self, samples: Any) -> Tensor:
        return self._access.logits_of(self._network, samples)

    def _users_losses(self, pool: Pool) -> Tensor:
        return self._access.losses_of(self._network, pool.samples, len(pool))

    def _trained_losses(self, pool: Pool) -> Tensor:
        self._count("training", len(pool))
        logits = self._forward(pool.samples)
        return self._target.losses(logits, self._target.beside(logits, pool.targets))

    def _embedding(self, samples: Any) -> Tensor:
        model: Any = self._network
        return self._access.call(model.replay_features, model, samples)

    def _named_or_final_features(self, pool: Pool) -> Tensor:
        where, samples = self._access.features, pool.samples
        forward = partial(self._forward, samples)
        if callable(where):
            return _flat(where(self._network, samples))
        if where is not None:
            run = partial(self._users_losses, pool) if self._access.loss and not self._access.forward else forward
            return _flat(layers.layer_output(self._network, where, run, len(pool)))
        seen = layers.through_head(self._network, forward, "say where its features are with features=...")
        return seen.features.reshape(len(seen.logits), -1)

    def _gradients(self, pool: Pool, weights: Sequence[Tensor]) -> list[Tensor | None]:
        self._count("training", len(pool))
        with torch.enable_grad(), recurrent_gradients(self._network):
            if self._access.loss:
                loss = self._users_losses(pool).mean()
            else:
                logits = self._forward(pool.samples)
                loss = self._target.loss(logits, self._target.beside(logits, pool.targets))
            gradients = torch.autograd.grad(loss, weights, allow_unused=True) if weights and loss.requires_grad else ()
        if all(gradient is None for gradient in gradients):
            raise ReplayBenchError("the loss reaches no trained weight: the model is frozen, or not the optimizer's")
        return list(gradients)

    def _passes(self, pool: Pool, kind: str, compute: Callable[[Pool], Tensor]) -> Tensor:
        parts: Iterable[Pool] = [pool]
        if len(pool) > _LARGEST_PASS:
            pieces = np.array_split(np.arange(len(pool)), math.ceil(len(pool) / _LARGEST_PASS))
            parts = (pool[piece[0] : piece[-1] + 1] for piece in pieces)
        # One sample has no batch statistics.
        mode = self._norm if len(pool) > 1 else "running"
        self._count(kind, len(pool))
        replaced = weights_replaced(self._weights) if self._weights else nullcontext()
        isolation = nullcontext() if self._is_stateless else isolated(self._network, mode)
        with isolation, replaced, torch.no_grad():
            outputs = [compute(part) for part in parts]
            output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if len(output) != len(pool):
            raise ReplayBenchError(f"the model gave {len(output)} rows for {len(pool)} samples")
        return self._exported(output, pool)

    def _exported(self, output: Tensor, pool: Pool) -> Tensor:
        self._outputs.append(output)
        return (output if pool.is_on_device else output.cpu()).double()


def dropout_noise(rng: np.random.Generator, width: int, n: int = _DROPOUT_SAMPLES) -> np.ndarray:
    return rng.random((n, width), np.float32)


def _are_probabilities(targets: Any) -> bool:
    """True for one-hot and soft labels, and false for multi-label and regression targets."""
    rows = targets.double()
    return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.02).all())


def _are_values_to_predict(targets: Any, outputs: int) -> bool:
    """Whether these look like regression targets.

    So do stored logits, and a user who stores those must give labels=.
    """
    if not isinstance(targets, Tensor):
        return False
    each = targets.shape[1:].numel()
    return each == outputs or (each == 1 and targets.is_floating_point() and bool((targets % 1 != 0).any()))


def _flat(features: Tensor) -> Tensor:
    """Feature maps are average-pooled; anything else is flattened."""
    if not isinstance(features, Tensor):
        raise ReplayBenchError(f"features must be a tensor, not {type(features).__name__}")
    return features.mean((2, 3)) if features.ndim == 4 else features.reshape(len(features), -1)
