"""Taking apart and rebuilding batches that are tensors, or tuples, lists and dicts of them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError


def outline(batch: Any, plain: bool = False) -> Any:
    """The batch's structure with None for each tensor. `plain` drops named tuples' types, which are code."""
    if isinstance(batch, Mapping):
        return {key: outline(part, plain) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [outline(part, plain) for part in batch]
        return tuple(parts) if plain and isinstance(batch, tuple) else _like(batch, parts)
    return None


def leaves(batch: Any, structure: Any) -> list[Tensor]:
    """The batch's tensors in the structure's order, all of one length."""
    found = list(_walk(batch, structure, "samples"))
    if not found:
        raise ReplayBenchError("the batch holds no tensor")
    lengths = [tensor.shape[0] for tensor in found]
    if len(set(lengths)) > 1:
        raise ReplayBenchError(f"all parts of a batch need the same first dimension, not {lengths}")
    return found


def read(structure: Any, tensors: list[Tensor], rows: np.ndarray) -> Any:
    return _assemble(structure, rows_of(tensors, rows))


def _assemble(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, dict):
        return {key: _assemble(part, tensors) for key, part in structure.items()}
    return _like(structure, [_assemble(part, tensors) for part in structure])


def rows_of(tensors: list[Tensor], rows: np.ndarray) -> Iterator[Tensor]:
    index = torch.from_numpy(np.ascontiguousarray(rows))
    return (tensor.index_select(0, index.to(tensor.device, non_blocking=True)) for tensor in tensors)


def _like(sequence: Any, parts: list[Any]) -> Any:
    return type(sequence)(*parts) if hasattr(sequence, "_fields") else type(sequence)(parts)


def _walk(batch: Any, structure: Any, where: str) -> Iterator[Tensor]:
    if structure is None and isinstance(batch, Tensor):
        if batch.ndim == 0:
            raise ReplayBenchError(f"{where} has no batch dimension; add a single sample as a batch of one")
        yield batch.detach()
    elif isinstance(structure, dict) and isinstance(batch, Mapping) and batch.keys() == structure.keys():
        for key, part in structure.items():
            yield from _walk(batch[key], part, f"{where}[{key!r}]")
    elif isinstance(structure, tuple | list) and isinstance(batch, tuple | list) and len(batch) == len(structure):
        for position, part in enumerate(structure):
            yield from _walk(batch[position], part, f"{where}[{position}]")
    elif structure is None and not isinstance(batch, tuple | list | Mapping):
        raise ReplayBenchError(f"{where} must be a tensor, not {type(batch).__name__}")
    else:
        raise ReplayBenchError(f"{where} does not have the structure of the samples already stored")
