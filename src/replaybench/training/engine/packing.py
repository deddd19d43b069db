"""A plan's arrays as one run of bytes, so that a block of plans reaches the device in one copy."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.training.engine.planning import PlannedStep

_ALIGNMENT = 8


@dataclass(frozen=True)
class PackedPlan:
    plan: PlannedStep
    shape: tuple[Any, ...]  # All that a graph would freeze: each array's type and shape, and every other value.
    content: bytes


def packed(plan: PlannedStep) -> PackedPlan:
    shape: list[Any] = []
    parts: list[bytes] = []

    def visit(value: Any) -> None:
        if isinstance(value, np.ndarray):
            shape.append((value.dtype, value.shape))
            parts.extend((value.tobytes(), bytes(-value.nbytes % _ALIGNMENT)))
        elif (members := _members(value)) is not None:
            shape.append(tuple(members))
            for member in members.values():
                visit(member)
        else:
            shape.append(value)

    visit(plan)
    return PackedPlan(plan, tuple(shape), b"".join(parts))


def unpacked(plan: PlannedStep, content: Tensor) -> PlannedStep:
    """The plan with views of `content` for its arrays."""
    start = 0

    def view(array: np.ndarray) -> Tensor:
        nonlocal start
        piece, start = content[start : start + array.nbytes], start + array.nbytes + -array.nbytes % _ALIGNMENT
        return piece.view(getattr(torch, array.dtype.name)).view(array.shape)

    return _mapped(plan, view)


def _mapped(value: Any, function: Callable[[np.ndarray], Tensor]) -> Any:
    if isinstance(value, np.ndarray):
        return function(value)
    if (members := _members(value)) is None:
        return value
    members = {name: _mapped(member, function) for name, member in members.items()}
    return (
        list(members.values())
        if isinstance(value, list)
        else members
        if isinstance(value, dict)
        else replace(value, **members)
    )


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict | list):
        return value if isinstance(value, dict) else dict(enumerate(value))
    kind: Any = type(value)
    return {name: getattr(value, name) for name in _device_fields(kind)} if is_dataclass(value) else None


@cache
def _device_fields(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.compare]
