"""Tiny models, pools and buffers."""

import copy
import itertools
import random

import numpy as np
import torch
from torch import nn

from replaybench import ReplayBuffer
from replaybench.memory.memory import loose_pool
from replaybench.selection.access import Access
from replaybench.selection.strategies import RECIPES
from replaybench.selection.view import ModelView


def rng(seed=0):
    return np.random.default_rng(seed)


def batch(n, seed=0, classes=3):
    return torch.from_numpy(rng(seed).standard_normal((n, 4), np.float32)), torch.arange(n) % classes


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def pool_of(x, y=None):
    x = torch.as_tensor(x)
    return loose_pool(x if y is None else (x, torch.as_tensor(y)), Access())


def echo(**options):
    """A view in which the samples are their own logits and features."""
    return ModelView(nn.Identity(), Access(features=""), **options)


def filled(select="random", n=12, tasks=1, capacity=100, **options):
    buffer = ReplayBuffer(capacity, select, **options)
    for task in range(tasks):
        buffer.add(batch(n, seed=task), task=task)
    return buffer


def needs_of(model, seed=99):
    return {"incoming": batch(5, seed), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def every_strategy():
    for name, recipe in RECIPES.items():
        choices = [("unbalanced", "balanced")]
        if recipe.score:
            choices += [("hard", "easy"), ("top", "proportional")]
            choices += [] if "history" in recipe.needs else [("live", "cached")]
        yield from (":".join([name, *suffixes]) for suffixes in itertools.product(*choices))


def frozen(value):
    """Nested state as something that == compares bit for bit, NaN included."""
    if isinstance(value, torch.Tensor):
        values = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, values.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(part) for key, part in value.items()}
    return [frozen(part) for part in value] if isinstance(value, tuple | list) else copy.copy(value)


def surroundings(model, optimizer=None):
    return {
        "model": frozen(model.state_dict()),
        "gradients": frozen([weight.grad for weight in model.parameters()]),
        "flags": [module.training for module in model.modules()],
        "hooks": [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()],
        "optimizer": optimizer and frozen(optimizer.state_dict()),
        "torch": frozen(torch.get_rng_state()),
        "numpy": frozen(np.random.get_state()),
        "python": random.getstate(),
    }
