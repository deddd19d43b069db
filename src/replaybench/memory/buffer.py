"""The replay buffer as users see it: checked arguments around a Memory."""

import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from replaybench.errors import ReplayBenchError, unknown_name
from replaybench.memory.drawing import Candidates
from replaybench.memory.memory import Memory, check_logits, loose_pool
from replaybench.memory.policies import policy_of
from replaybench.part_state import UnsavableState, has_state, load_state, saved_state
from replaybench.selection import strategies
from replaybench.selection.access import Access
from replaybench.selection.isolation import Norm, outside_inference_mode
from replaybench.selection.pool import Pool
from replaybench.selection.scores import Score
from replaybench.selection.view import ModelView


@dataclass(frozen=True)
class Draw:
    """Replayed samples, with their slots and their positions in the stream."""

    samples: Any
    slots: np.ndarray
    ids: np.ndarray


class ReplayBuffer:
    """Stores samples from a stream, and chooses which of them to replay.

    Args:
        capacity: The most items to hold, or None for no limit.
        select: A strategy such as "entropy:hard", a score function, or a tuple of a function and suffixes.
        seed: Fixes what is kept and drawn. The buffer draws nothing from the global generators.
        candidates: How many random items a strategy chooses among, or "all".
        keep: reservoir, class-balanced, ring, herding, gss, or a score function whose highest items stay.
        scoring_norm: The batch-norm statistics used in scoring: running, batch or update.
        forward: `forward(model, samples)` gives logits. By default the model is called on the samples' inputs.
        features: A layer's name, or `features(model, samples)`. By default, the last linear layer's input.
        labels: The key or position of the labels in a batch, or `labels(samples)`.
        transform: Applied to samples on their way out, to the caller and to the model. Not applied to `incoming`.
    """

    def __init__(
        self,
        capacity: int | None,
        select: strategies.Select = "random",
        *,
        seed: int = 0,
        candidates: Candidates | None = None,
        keep: str | Score = "reservoir",
        scoring_norm: Norm = "running",
        forward: Callable[[nn.Module, Any], Tensor] | None = None,
        features: str | Callable[[nn.Module, Any], Tensor] | None = None,
        labels: str | int | Callable[[Any], Tensor] | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        policy = policy_of(keep)
        if scoring_norm not in get_args(Norm):
            raise unknown_name("scoring_norm", scoring_norm, get_args(Norm))
        if capacity is None and keep != "reservoir":
            raise ReplayBenchError(f"an unbounded buffer keeps everything, so keep={policy.name!r} would do nothing")
        self._access, self._norm = Access(forward, features, labels), scoring_norm
        self._memory = Memory(
            None if capacity is None else _whole("capacity", capacity, 1),
            strategies.parse(select),
            _whole("seed", seed, 0),
            candidates if candidates in (None, "all") else _whole("candidates", candidates, 1),
            policy,
            self._access,
            transform or (lambda batch: batch),
        )

    def __len__(self) -> int:
        return len(self._memory)

    @outside_inference_mode()
    def add(
        self, batch: Any, *, task: int = 0, model: nn.Module | None = None, logits: Tensor | None = None, uses: int = 1
    ) -> None:
        """Offer a batch. A cached strategy scores it from `logits` or `model`, or else at the next `sample`."""
        needs = self._memory.strategy.needs
        can_score = "incoming" not in needs and (model is not None or (logits is not None and "features" not in needs))
        self._memory.add(batch, self._view(model), _whole("task", task, 0), _whole("uses", uses, 0), logits, can_score)

    def sample(
        self,
        k: int,
        model: nn.Module | None = None,
        *,
        incoming: Any = None,
        optimizer: Optimizer | None = None,
        exclude_task: int | None = None,
    ) -> Any:
        """Up to k samples, in the structure in which they were added."""
        return self.draw(k, model, incoming=incoming, optimizer=optimizer, exclude_task=exclude_task).samples

    @outside_inference_mode()
    def draw(
        self,
        k: int,
        model: nn.Module | None = None,
        *,
        incoming: Any = None,
        optimizer: Optimizer | None = None,
        exclude_task: int | None = None,
    ) -> Draw:
        """As `sample`, with what `update` needs. Given the model, a cached strategy rescores what it drew."""
        if not len(self):
            raise ReplayBenchError("the buffer is empty; check len(buffer) before sampling")
        view = self._view(model, incoming, optimizer)
        excluded = None if exclude_task is None else _whole("exclude_task", exclude_task, 0)
        pool = self._memory.propose(_whole("k", k, 0), view, excluded)
        # The caller's copy is not the one that is scored, since a model may change its input in place.
        draw = Draw(pool[:].samples, pool.slots, pool.ids)
        if model is not None:
            self._memory.rescore(pool, view)
        self._memory.record(pool)
        return draw

    def update(self, draw: Draw, logits: Tensor) -> None:
        """Refresh a draw's cached scores from the logits of your own forward pass. Replaced items are skipped."""
        if not isinstance(draw, Draw):
            raise ReplayBenchError("update takes the result of draw(), not that of sample()")
        check_logits(logits, len(draw.slots))
        strategy = self._memory.strategy
        if strategy.cached_score and strategy.needs & {"features", "incoming"}:
            raise ReplayBenchError(f"{strategy.name} cannot be scored from logits alone; pass model=... to draw()")
        held = draw.slots < len(self)
        held[held] = self._memory.stored(draw.slots[held]).ids == draw.ids[held]
        self._memory.rescore(self._memory.stored(draw.slots[held]), self._view(None), logits[torch.from_numpy(held)])

    def samples(self) -> Any:
        """A copy of everything held. This does not count as replay."""
        if not len(self):
            raise ReplayBenchError("the buffer is empty")
        return self._memory.stored().samples

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which torch.load reads with weights_only=True."""
        state = self._memory.state()
        for setting, part in self._stateful_parts().items():
            try:
                state[f"{setting} state"] = saved_state(part)
            except UnsavableState as reason:
                logging.getLogger("replaybench").warning("the state of %s is left out: %s", state[setting], reason)
        return state

    @outside_inference_mode()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the items, the counters and the random stream. A refused state leaves the buffer as it was."""
        self._memory.load(state)
        for setting, part in self._stateful_parts().items():
            if setting == "keep" or state["select"] == self._memory.strategy.name:
                load_state(part, state.get(f"{setting} state"))

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"select": self._memory.strategy.score, "keep": self._memory.policy.rule}
        return {setting: part for setting, part in parts.items() if has_state(part)}

    def _view(self, model: nn.Module | None, incoming: Any = None, optimizer: Optimizer | None = None) -> ModelView:
        if model is not None and not isinstance(model, nn.Module):
            raise ReplayBenchError(f"model must be an nn.Module, not {type(model).__name__}")
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise ReplayBenchError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
        new = None if incoming is None else lambda: self._incoming_pool(incoming)
        return ModelView(model, self._access, self._norm, new, optimizer)

    def _incoming_pool(self, incoming: Any) -> Pool:
        pool = loose_pool(incoming, self._access)
        if not len(pool):
            raise ReplayBenchError("incoming holds no samples")
        return pool


def _whole(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ReplayBenchError(f"{name} must be a whole number of {least} or more, not {value!r}")
