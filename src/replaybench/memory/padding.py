"""Samples of unequal length: which parts are padded, with what, and on which side."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from replaybench.errors import ReplayBenchError, check_name, shown
from replaybench.memory import samples

Side = Literal["right", "left"]


@dataclass(frozen=True)
class Padding:
    values: dict[str | int, float] = field(default_factory=dict)
    side: Side = "right"

    @classmethod
    def checked(cls, pad: Mapping[Any, float] | None, side: Side) -> "Padding":
        check_name("pad_side", side, get_args(Side))
        pad = {} if pad is None else pad
        if not isinstance(pad, Mapping) or not all(isinstance(v, Real) and v == v for v in pad.values()):
            raise ReplayBenchError(
                f"pad must map keys or positions to numbers, as in {{'input_ids': 0}}, not {shown(pad)}"
            )
        if not pad and side != "right":
            raise ReplayBenchError("pad_side would do nothing without pad=")
        # Convert NumPy's numbers to Python's, since torch.load refuses them in a saved state.
        return cls({key: getattr(value, "item", lambda v=value: v)() for key, value in pad.items()}, side)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __str__(self) -> str:
        return f"pad={self.values!r}, pad_side={self.side!r}"

    def fills(self, structure: Any) -> list[float | None]:
        """For each tensor of a batch, its padding value if it has one."""
        return [self.values.get(path[-1]) if path else None for path in samples.paths(structure)]

    def check(self, structure: Any, tensors: list[Tensor]) -> None:
        keys = [path[-1] if path else None for path in samples.paths(structure)]
        if missing := [key for key in self.values if key not in keys]:
            raise ReplayBenchError(f"pad= names {missing[0]!r}, but the samples' parts are {keys}")
        for key, fill, tensor in zip(keys, self.fills(structure), tensors, strict=True):
            if fill is not None and tensor.ndim < 2:
                remedy = f"; if this is a list of single samples, {samples.LIST_REMEDY}" * isinstance(structure, list)
                raise ReplayBenchError(f"pad= names {key!r}, which has one value a sample and so no length{remedy}")
            if (
                fill is not None
                and not tensor.is_floating_point()
                and torch.tensor(fill).to(tensor.dtype).item() != fill
            ):
                raise ReplayBenchError(f"{key!r} is {tensor.dtype}, which cannot hold the padding value {fill}")

    def lengths(self, tensor: Tensor, fill: float) -> Tensor:
        """Each row's length without its padding."""
        used = (tensor != fill).unsqueeze(-1).flatten(2).any(2)
        from_the_padded_end = used.flip(1) if self.side == "right" else used
        return (from_the_padded_end.cumsum(1) > 0).sum(1)

    def span(self, length: int, width: int) -> slice:
        """Where a row of this length lies within this width."""
        return slice(length) if self.side == "right" else slice(width - length, width)

    def joined(self, batches: list[Any]) -> Any:
        """The rows of all the batches, with the first one's structure and device, padded to the widest."""
        structure = samples.outline(batches[0])
        columns = zip(*(samples.leaves(batch, structure) for batch in batches), strict=True)
        parts = zip(samples.paths(structure), self.fills(structure), columns, strict=True)
        return samples.assemble(structure, (self._joined(*part) for part in parts))

    def _joined(self, path: samples.KeyPath, fill: float | None, tensors: tuple[Tensor, ...]) -> Tensor:
        first, widened = tensors[0], []
        for tensor in tensors:
            check_shapes(path, first, tensor, is_padded=fill is not None)
            if fill is not None and first.ndim > 1 and tensor.shape[1] < (width := max(t.shape[1] for t in tensors)):
                narrow, tensor = tensor, tensor.new_full((len(tensor), width, *tensor.shape[2:]), fill)
                tensor[:, self.span(narrow.shape[1], width)] = narrow
            widened.append(tensor.to(first.device))
        return torch.cat(widened)


NO_PADDING = Padding()


def check_shapes(path: samples.KeyPath, held: Tensor, new: Tensor, is_padded: bool) -> None:
    differ_in_length_at_most = held.ndim == new.ndim and held.shape[2:] == new.shape[2:]
    if held.shape[1:] == new.shape[1:] or (is_padded and differ_in_length_at_most):
        return
    key = f"{path[-1]!r}" if path else "0"
    remedy = f"; to pad them, pass pad={{{key}: VALUE}}{'' if path else ' and wrap the batch in a tuple'}"
    raise ReplayBenchError(
        f"{samples.name_of(path)} has items of shape {tuple(held.shape[1:])} and of shape {tuple(new.shape[1:])}"
        f"{remedy if differ_in_length_at_most else ''}"
    )
