"""Taking apart and rebuilding batches that are tensors, or tuples, lists and dicts of them."""

from collections import namedtuple
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError

KeyPath = tuple[Any, ...]  # The keys and positions that lead to a tensor.
COLLATE = "stack them into one batch, as torch.utils.data.default_collate or your collator does"
LIST_REMEDY = f"{COLLATE} (or pass a batch's parts as a tuple)"
# Torch cannot index unsigned types, so they are viewed as signed ones of the same size.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def outline(batch: Any) -> Any:
    """The batch's structure with None for each tensor."""
    if isinstance(batch, Mapping):
        return {key: outline(part) for key, part in batch.items()}
    return _like(batch, [outline(part) for part in batch]) if isinstance(batch, tuple | list) else None


def may_be_rows(batch: Any, counts: Collection[int] = ()) -> bool:
    """Whether a list is ambiguous: it could hold single samples, or the parts of one batch, as a DataLoader gives.

    A list that plainly holds samples is refused. `counts` are the lengths of whatever came with it, such as ids.
    """
    structure = outline(batch)
    if type(batch) is not list or not batch or any(part != structure[0] for part in structure):
        return False
    rows = [[reduce(getitem, path, row) for path in paths(structure[0])] for row in batch]
    kinds = {tuple((getattr(part, "dtype", None), getattr(part, "ndim", 0)) for part in row) for row in rows}
    if len(kinds) > 1 or not rows[0]:
        return False
    dimensions, first = {ndim for _, ndim in kinds.pop()}, rows[0][0]
    # Tuples or dicts of vectors must be single samples, since a DataLoader would have given lists and 2-D input_ids.
    are_records = isinstance(batch[0], Mapping | tuple) and (len(batch) > 1 or "input_ids" in structure[0])
    if (
        0 in dimensions
        or (dimensions == {1} and are_records)
        or (dimensions == {3} and len(batch) > 1 and len(first) == 3 and first.shape[1] == first.shape[2] >= 8)
        or (len(batch) in counts and len(first) not in counts)
    ):
        raise ReplayBenchError(f"this is a list of single samples, not a batch; {LIST_REMEDY}")
    if counts or len({tuple(part.shape for part in row) for row in rows}) > 1:
        # Single samples would all have one shape, so these are a batch's parts.
        return False
    return len(batch) > 1 or (dimensions == {1} and structure[0] is not None)


def to_plain(structure: Any) -> Any:
    """A named tuple's type is code, so it is saved as (name, fields, parts)."""
    if isinstance(structure, dict):
        return {key: to_plain(part) for key, part in structure.items()}
    if structure is None:
        return None
    parts = [to_plain(part) for part in structure]
    if hasattr(structure, "_fields"):
        return type(structure).__name__, list(structure._fields), parts
    return tuple(parts) if isinstance(structure, tuple) else parts


def from_plain(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: from_plain(part) for key, part in plain.items()}
    if plain and isinstance(plain[0], str):
        name, fields, parts = plain
        return namedtuple(name, fields, rename=True)(*map(from_plain, parts))
    return None if plain is None else _like(plain, [from_plain(part) for part in plain])


def paths(structure: Any) -> list[KeyPath]:
    if structure is None:
        return [()]
    parts = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return [(key, *path) for key, part in parts for path in paths(part)]


def name_of(path: KeyPath) -> str:
    return "samples" + "".join(f"[{key!r}]" for key in path)


def leaves(batch: Any, structure: Any) -> list[Tensor]:
    """The batch's tensors in the structure's order, all of one length."""
    found = list(_walk(batch, structure, "samples"))
    if not found:
        raise ReplayBenchError("the batch holds no tensor")
    lengths = [tensor.shape[0] for tensor in found]
    if len(set(lengths)) > 1:
        remedy = f"; if these are single samples, {COLLATE}" if isinstance(batch, list) else ""
        raise ReplayBenchError(f"all parts of a batch need the same first dimension, not {lengths}{remedy}")
    return found


def read(structure: Any, tensors: list[Tensor], rows: np.ndarray) -> Any:
    return assemble(structure, rows_of(tensors, rows))


def part_of(batch: Any, positions: np.ndarray) -> Any:
    structure = outline(batch)
    return read(structure, leaves(batch, structure), positions)


def assemble(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is None:
        return next(tensors)
    if isinstance(structure, dict):
        return {key: assemble(part, tensors) for key, part in structure.items()}
    return _like(structure, [assemble(part, tensors) for part in structure])


def rows_of(tensors: list[Tensor], rows: np.ndarray) -> Iterator[Tensor]:
    if all(map(_suits_numpy, tensors)):
        return (torch.from_numpy(tensor.numpy()[rows]) for tensor in tensors)
    index = torch.from_numpy(np.ascontiguousarray(rows))
    return (_rows(tensor, index.to(tensor.device, non_blocking=tensor.is_cuda)) for tensor in tensors)


def write(stored: Tensor, rows: np.ndarray, new: Tensor) -> None:
    if _suits_numpy(stored) and _suits_numpy(new):
        stored.numpy()[rows] = new.numpy()
        return
    if signed := _SIGNED.get(stored.dtype):
        stored, new = stored.view(signed), new.view(signed)
    stored[torch.from_numpy(rows)] = new.to(stored.device)


def _suits_numpy(tensor: Tensor) -> bool:
    """NumPy indexes row numbers and labels faster than torch, which would take 5% of a small network's step."""
    return tensor.dtype is torch.int64 and tensor.is_cpu and type(tensor) is Tensor


def _rows(tensor: Tensor, index: Tensor) -> Tensor:
    if signed := _SIGNED.get(tensor.dtype):
        return tensor.view(signed).index_select(0, index).view(tensor.dtype)
    return tensor.index_select(0, index)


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
        is_list = type(batch) is list and where == "samples"
        remedy = f"; if these lists are of single samples, {COLLATE}" if is_list else ""
        raise ReplayBenchError(f"{where} does not have the structure of the samples already stored{remedy}")
