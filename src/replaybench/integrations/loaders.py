"""What a user's sampler and collator do, found by trying them."""

import copy
from collections.abc import Callable, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from replaybench.memory import samples
from replaybench.memory.padding import Padding, Side

_FRAMEWORKS = ("torch.", "accelerate.", "lightning.", "transformers.")


def samples_every_row(loader: Any, processes: int) -> bool:
    n, sampler = len(loader.dataset), loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler).__module__.startswith(_FRAMEWORKS):
        inner = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        if inner is None:
            break
        sampler = inner
    if type(sampler).__module__.startswith("transformers."):
        return True
    if type(sampler) in (RandomSampler, SequentialSampler):
        return min(len(sampler), len(sampler.data_source)) >= n
    if isinstance(sampler, DistributedSampler):  # Lightning wraps a user's sampler as its data set.
        return isinstance(sampler.dataset, Sized) and len(sampler.dataset) >= n
    if not isinstance(sampler, Sized):
        return False
    if hasattr(sampler, "weights"):
        return len(sampler) >= n and int(torch.as_tensor(sampler.weights).count_nonzero()) >= n
    # Iterate over a copy, since iterating over the sampler might change its next epoch.
    twin: Any = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    rows = {int(row) for item in islice(twin, len(twin)) for row in (item if isinstance(item, list) else [item])}
    return len(rows) * (processes if hasattr(sampler, "rank") else 1) >= n


def side_of_mask(batch: Any) -> Side | None:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.numel():
        return None
    return _side(is_left=not mask[:, 0].all(), is_right=not mask[:, -1].all())


def side_of_collator(collate: Callable[[list[Any]], Any], rows: list[Any], padding: Padding) -> Side | None:
    """The side on which it pads, found by collating rows together and alone."""
    try:
        together = collate(rows)
    except (RuntimeError, ValueError, AssertionError):  # It does not pad, which is enough for batches of one.
        return None
    if side := side_of_mask(together):
        return side
    structure = samples.outline(together)
    parts = list(zip(samples.leaves(together, structure), padding.fills(structure), strict=True))
    for number, row in enumerate(rows):
        for (wide, fill), alone in zip(parts, samples.leaves(collate([row]), structure), strict=True):
            if fill is not None and wide.ndim > 1 and (added := wide.shape[1] - alone.shape[1]) > 0:
                is_fill = wide[number] == fill
                if side := _side(is_left=bool(is_fill[:added].all()), is_right=bool(is_fill[-added:].all())):
                    return side
    return None


def _side(is_left: bool, is_right: bool) -> Side | None:
    return None if is_left == is_right else "left" if is_left else "right"
