"""How a saved model scores prepared inputs, and the check that it still does so as it did in its run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from replaybench.methods.base import Method
from replaybench.models.building import as_built
from replaybench.randomness import Streams
from replaybench.selection.isolation import isolated, seed_global_generators
from replaybench.training.evaluation import final_features

_PROBES = 4
_TOKEN_RANGE = 5, 25  # Every vocabulary has these, and they are seldom all markers.
_KEPT_SCORES = 1000  # A language model gives far more.
# As a share of the largest score. They allow for another device, whose products may have fewer bits.
_TOLERANCES = {"float32": 0.01, "bf16": 0.1}


@dataclass
class Scorer:
    model: nn.Module
    method: Method
    class_means: dict[str, Tensor] | None  # Under predict=ncm, the `classes` and their unit `means`.
    n_classes: int

    def __call__(self, x: Tensor, task: int) -> Tensor:
        if self.method.overrides("predict"):
            return self.method.hook("predict")(as_built(self.model), x)
        if self.class_means is None:
            return self.method.as_tested_on(task, self.model)(x)
        scores = torch.full((len(x), self.n_classes), -torch.inf, device=x.device)
        directions = nn.functional.normalize(final_features(self.model, x))
        scores[:, self.class_means["classes"]] = directions @ self.class_means["means"].T
        return scores


def probe_of(scorer: Scorer, shape: tuple[int, ...], kind: str, precision: str, device: torch.device) -> Any:
    """Random inputs with their scores, or None if the scores are random too. A probe holds nothing of the data."""
    rng = Streams(0).at("probe")
    values = rng.integers(*_TOKEN_RANGE, (_PROBES, *shape)) if kind == "tokens" else rng.random((_PROBES, *shape), "f")
    x = torch.from_numpy(values)
    first, second = _probed(scorer, x.to(device), times=2)
    return {"x": x, "scores": first} if _agree(first, second, precision) else None


def passes(scorer: Scorer, probe: dict[str, Tensor], precision: str) -> bool:
    (scores,) = _probed(scorer, probe["x"], times=1)
    return _agree(probe["scores"].cpu(), scores, precision)


def _probed(scorer: Scorer, x: Tensor, times: int) -> Iterator[Tensor]:
    for time in range(times):
        with isolated(scorer.model), torch.no_grad():
            seed_global_generators(Streams(0).at("probe", time))
            scores = scorer(x, 0).flatten(1)[:, :_KEPT_SCORES].float().cpu().clone()
        yield scores


def _agree(saved: Tensor, found: Tensor, precision: str) -> bool:
    largest = saved.nan_to_num(0, 0, 0).abs().max().item()
    allowed = _TOLERANCES[precision] * largest
    return saved.shape == found.shape and torch.allclose(saved, found, rtol=0, atol=allowed, equal_nan=True)
